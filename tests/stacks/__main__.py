"""Build each stack, run the model states in it, and restore its checkpoints under the pins."""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from importlib import metadata
from pathlib import Path
from xml.etree import ElementTree

from tests.stacks import HERE, QUICK, STACKS

ROOT = HERE.parents[1]
TESTS = {
    "exact": ["tests/end_to_end/test_exact.py::test_restores_exactly"],
    "floats": ["tests/end_to_end/test_dequantize.py"],
}


def call(*command, check=True, **variables):
    # An overlay also sees the pytest plugins of the versions that it hides.
    fixed = {"OMP_NUM_THREADS": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "TQDM_DISABLE": "1"}
    environment = os.environ | fixed | variables
    return subprocess.run([*map(str, command)], cwd=ROOT, env=environment, check=check).returncode


def pip(python, *arguments):
    options = ["--quiet", "--no-compile", "--no-warn-conflicts"]
    call(sys.executable, "-m", "pip", "--python", python, "install", *options, *arguments)


def installed(site):
    return {item.name: item.version for item in metadata.distributions(path=[str(site)])}


def build(name, home):
    stack, listed, folder = STACKS[name], HERE / f"{name}.txt", home / name
    python, ready = folder / "bin" / "python", folder / ".ready"
    recipe = repr(stack.conda) + listed.read_text()
    recipe += (ROOT / "pyproject.toml").read_text() if stack.own_tool else ""
    if ready.exists() and ready.read_text() == recipe:
        return python
    base, options = sys.executable, []
    if stack.conda:
        prefix, options = home / f"{name}-torch", ["--system-site-packages"]
        action = "install" if (base := prefix / "bin" / "python").exists() else "create"
        where = ["--prefix", prefix, "--channel", "conda-forge"]
        call("micromamba", action, "--yes", "--quiet", *where, *stack.conda)
    call(base, "-m", "venv", "--clear", "--without-pip", *options, folder)
    (site,) = folder.glob("lib/python*/site-packages")
    if stack.own_tool:
        _install_beside(python, site, listed)
    else:
        # The lists are complete, so pip never goes looking for a torch of several GB.
        pip(python, "--no-deps", "--requirement", listed)
    below = [] if stack.conda or stack.own_tool else [x for x in sys.path if "-packages" in x]
    (site / "checkout.pth").write_text("\n".join([str(ROOT / "src"), *below]))
    (folder / "seaweedfs").symlink_to(Path(sys.prefix, "seaweedfs"))  # For tests/support/s3.py.
    ready.write_text(recipe)
    return python


def _install_beside(python, site, listed):
    """Set up a tool as its user does, then add quantkeep with its extras."""
    torch = metadata.distribution("torch")
    for top in {file.parts[0] for file in torch.files} - {"..", "__pycache__"}:
        (site / top).symlink_to(torch.locate_file(top))
    same_torch = f"torch=={torch.version}"
    pip(python, same_torch, "--requirement", listed)
    before = installed(site)
    pip(python, same_torch, f"{ROOT}[all]")
    if changed := before.items() - installed(site).items():
        sys.exit(f"Installing quantkeep changed {sorted(changed)}")
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run([python, "-c", example], cwd=scratch, check=True)
    print(f"Installing changed none of {len(before)} packages, and the README's example ran.")
    call(sys.executable, "-m", "pip", "--python", python, "uninstall", "-qy", "quantkeep")
    pip(python, same_torch, "expecttest", "hypothesis", "pytest")


def outcomes(python, tests, states, report):
    """Return the states that passed every test, and those that were only refused as too old."""
    options = ["-q", "--tb=no", "-p", "no:cacheprovider", f"--junitxml={report}"]
    call(python, "-m", "pytest", *options, *tests, check=False, CASES=",".join(states))
    failures = defaultdict(list)
    for test in ElementTree.parse(report).iter("testcase"):
        if state := re.search(r"\[(\w+-\w+)", test.get("name")):
            failures[state[1]] += [x.text or "" for x in test if x.tag in ("failure", "error")]
    passed = {state for state, texts in failures.items() if not texts}
    too_old = re.compile(r"LibraryError: .*support")
    refused = {state for state, texts in failures.items() if all(map(too_old.search, texts))}
    return passed, refused - passed


def run(name, python, folder, cases):
    """Return the stack's cells of the table in docs/libraries.md, and whether all is well."""
    chosen = {"CASES": cases} if cases else {}
    call(python, "-m", "tests.stacks.upgrades", "write", folder, **chosen)
    states = json.loads((folder / "made.json").read_text())
    cells, wrong = [len(states)], set(cases.split(",")) - set(states) if cases == QUICK else set()
    for column, tests in TESTS.items():
        passed, refused = outcomes(python, tests, states, folder / f"{column}.xml")
        cells.append(len(passed))
        wrong |= set(states) - passed - (set() if STACKS[name].in_window else refused)
    call(sys.executable, "-m", "tests.stacks.upgrades", "read", folder)
    ways = json.loads((folder / "read.json").read_text())
    cells += [ways.get("restored", 0), ways.get("portable", 0)]
    others = [HERE / "test_files.py", *HERE.glob(f"in_{name}"), *STACKS[name].more]
    files = call(python, "-m", "pytest", "-q", *others, check=False)
    if wrong:
        print(f"{name} fails {', '.join(sorted(wrong))}. The reports are in {folder}.")
    return cells, not (wrong or files or ways.get("failed"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(STACKS))
    parser.add_argument("--quick", action="store_true", help="run only the states that CI runs")
    parser.add_argument("--home", type=Path, default=ROOT / ".venv" / "stacks")
    arguments = parser.parse_args()
    manual, status = (ROOT / "docs" / "libraries.md").read_text(), 0
    for name in arguments.names:
        python = build(name, arguments.home.absolute())
        folder = Path(tempfile.mkdtemp(prefix=f"{name}-", dir=python.parents[1]))
        cells, is_well = run(name, python, folder, QUICK if arguments.quick else STACKS[name].cases)
        print(row := f"| {' | '.join(map(str, [name, *cells]))} |", flush=True)
        # A state that a stack stops making would otherwise go missing without a word.
        if not (arguments.quick or row in manual):
            print("docs/libraries.md has other counts.")
            is_well = False
        if is_well:
            shutil.rmtree(folder)
        status |= not is_well
    return status


if __name__ == "__main__":
    sys.exit(main())
