"""The options that choose and name a script's reported numbers."""

import pytest

from agent import LabError


@pytest.mark.parametrize("bare", [r"(\S+)", r"(\d+\.\d+)", r"\s*([\d.]+)"])
async def test_a_pattern_that_would_take_any_number_is_refused(service, bare):
    with pytest.raises(LabError) as error:
        await service.run(command="true", metrics={"loss": bare})

    assert error.value.kind == "usage"
    assert f"loss=loss={bare}" in error.value.hint


async def test_named_variants_stay_apart_and_keep_chooses_for_memory(user, service):
    user.write("train.py", "import sys; open('m.csv', 'w').write(f'gain,val_acc\\n1,{sys.argv[1]}')")
    await service.run("train.py", arguments=["0.1"])
    await service.run("train.py", arguments=["0.2"], name="wide", why="Is <b> *wider* better?", keep=["val_*"])
    typo = await service.run("train.py", arguments=["0.3"], name="deep", keep=["val_ac"])

    deep, wide, plain = [line for line in user.read("MEMORY.md").splitlines() if line.startswith("- ")]
    assert "gpu-train.md" in plain
    assert "`gain` 1" in plain
    assert "gpu-wide.md" in wide
    assert "`val_acc` 0.2" in wide
    assert "`gain`" not in wide
    assert r"&lt;b> \*wider\*" in wide
    assert "`gain`" not in deep
    assert "Did you mean 'val_acc'" in typo.warnings[0].text
