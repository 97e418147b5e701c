"""A small project to optimise, and a proposer that follows a script."""

import textwrap

# Its figure is counted and not timed, so no test depends on how busy the machine is.
COUNTED = """
    import json, os
    import model
    n = 100 + int(os.environ["GPU_EXPERIMENT_SEED"]) % 1000
    json.dump({"step_ms": model.COST, "checksum": model.total(n)}, open("results.json", "w"))
"""
MODEL = "COST = 100\ndef total(n):\n    return sum(range(n))\n"
FASTER = "sed -i s/100/50/ model.py; echo Halve it"
TERMS = {"edit": ["model.py"], "goal": "step_ms:min", "same": ["checksum"]}


def project(user, bench=COUNTED, model=MODEL):
    user.profile("local", agent_code=True)
    user.write("notebook/templates/note.md.j2", "{{ run.id }}")  # Each run's own page would take most of the time.
    user.write("bench.py", bench)
    user.write("model.py", model)


def proposing(user, *commands):
    """Return the options of a search whose nth trial runs the nth bash command."""
    for number, command in enumerate(commands, 1):
        user.write(user.shared / f"{number}.sh", command.encode())
    return {"proposer": f"bash {user.shared}/$GPU_EXPERIMENT_TRIAL.sh", "trials": len(commands)}


def writing(source, name="model.py"):
    return f"cat > {name} <<'END'\n{textwrap.dedent(source)}\nEND"


def codes(items):
    return [item.code.removeprefix("optimize.") for item in items]
