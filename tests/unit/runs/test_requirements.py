"""Each way in which projects declare requirements is read as their own tools read it."""

import pytest

from agent.core.catalog import Script
from agent.runs.environment.requirements import read_declared

WHEEL = "https://example.com/v1/flash_attn-2.6-cp311-cp311-linux_x86_64.whl"
GIT = "git+https://example.com/me/tool.git"


def pyproject(name, *dependencies, more=""):
    return f'[project]\nname = "{name}"\ndependencies = {list(dependencies)}\n{more}'


def read(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    declared = read_declared(Script(root / "train.py", "train.py", files.get("train.py", "").encode(), root=root), ())
    assert declared.problem is None
    return declared


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        (WHEEL, [WHEEL]),
        (f"flash-attn @ {WHEEL}", [f"flash-attn @ {WHEEL}"]),
        ("torch==2.1 --index-url https://example.com/cu118\nb -f ./wheels", ["torch==2.1", "b"]),
        ("pkg_resources==0.0.0\na==1", ["a==1"]),
    ],
)
def test_a_requirements_file_gives_what_pip_would_install(tmp_path, text, lines):
    assert read(tmp_path, {"requirements.txt": text}).lines == lines


def test_the_last_index_counts(tmp_path):
    text = "-i https://a.example\n--extra-index-url https://b.example\n--index-url=https://c.example"

    options = read(tmp_path, {"requirements.txt": text}).options

    assert options == ["--extra-index-url https://b.example", "--index-url=https://c.example"]


@pytest.mark.parametrize(
    ("line", "files"),
    [
        ("my_net==0.1", {"pyproject.toml": pyproject("My.Net")}),
        (f"-e {GIT}@1234#egg=my_net", {"setup.py": "setup(name='my-net')"}),
        (f"-e {GIT}@1234#egg=my_net", {"src/my_net/__init__.py": ""}),
        (f"-e {GIT}@1234#egg=my_net&subdirectory=libs/n", {"libs/n/pyproject.toml": pyproject("my-net")}),
    ],
)
def test_a_freeze_does_not_bring_an_old_copy_of_the_project_itself(tmp_path, line, files):
    assert read(tmp_path, {"requirements.txt": f"a==1\n{line}", **files}).lines == ["a==1"]


@pytest.mark.parametrize(
    "files",
    [
        {"setup.py": "NEEDS = ['a>=1', 'b']\nsetuptools.setup(name=find(), install_requires=NEEDS)"},
        {"setup.cfg": "[options]\ninstall_requires =\n  a>=1  # Why\n  b"},
        {
            "pyproject.toml": '[project]\nname = "p"\n[tool.setuptools.dynamic]\ndependencies = {file = ["needs.in"]}',
            "needs.in": "a>=1\nb",
        },
        {
            "requirements.txt": "-e .[more]",
            "setup.py": "setup(name='p', install_requires=['a>=1'], extras_require={'more': 'b', 'dev': ['c']})",
        },
    ],
)
def test_the_dependencies_of_setuptools_are_read_without_running_it(tmp_path, files):
    assert read(tmp_path, files).lines == ["a>=1", "b"]


@pytest.mark.parametrize(
    ("written", "lines"),
    [
        ('"^1.2.3"', ["a>=1.2.3,<2"]),
        ('"^0.2.3"', ["a>=0.2.3,<0.3"]),
        ('"~1.2.3"', ["a>=1.2.3,<1.3"]),
        ('">= 1.2, < 1.5"', ["a>=1.2,<1.5"]),
        ('"1.2.*"', ["a==1.2.*"]),
        ('"*"', ["a"]),
        ('"^1 || ^2"', ["a"]),
        ('[{version = "1", platform = "linux"}]', ["a==1 ; (sys_platform == 'linux')"]),
        ('{version = "2", extras = ["x"], python = "<3.11"}', ["a[x]==2 ; (python_version < '3.11')"]),
        ('{version = "2", optional = true}', []),
        (f'{{git = "{GIT[4:]}", tag = "v1"}}', [f"a @ {GIT}@v1"]),
    ],
)
def test_poetrys_constraints_mean_the_same_to_pip(tmp_path, written, lines):
    text = f'[tool.poetry.dependencies]\npython = "^3.9"\na = {written}'

    declared = read(tmp_path, {"pyproject.toml": text})

    assert (declared.lines, declared.python) == (lines, ">=3.9,<4")


def test_a_package_that_uv_takes_from_elsewhere_is_not_taken_from_the_index(tmp_path):
    sources = f"""
        [tool.uv.workspace]
        members = ["libs/*"]
        [tool.uv.sources]
        common = {{workspace = true}}
        near = {{path = "near"}}
        tool = {{git = "{GIT[4:]}", rev = "12", subdirectory = "py"}}
    """
    files = {
        "pyproject.toml": pyproject("p", "common", "near>=1", "tool[x]>=1", more=sources),
        "libs/c/pyproject.toml": pyproject("common", "a"),
        "near/pyproject.toml": pyproject("near", "b"),
    }

    declared = read(tmp_path, files)

    assert declared.lines == ["a", "b", f"tool[x] @ {GIT}@12#subdirectory=py"]
    assert list(declared.projects) == [tmp_path, tmp_path / "libs/c", tmp_path / "near"]
