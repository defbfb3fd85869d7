"""run_train.sh and run_tests.sh in a fresh clone. Python is a stand-in that records its calls and installs nothing."""

import shutil
import subprocess

import pytest

from tests.support.launch_jobs import REPOSITORY

FAKE_PYTHON = r"""#!/bin/bash
environment=${0%/bin/*}
case "$*" in
--version) echo "Python 3.9.2" ;;
*version_info*) [[ -z $TOO_OLD ]] ;;
*find_spec*nvidia*) [[ -e $environment/has-cuda ]] ;;
*find_spec*pytest*) [[ -e $environment/has-test-extra ]] ;;
*find_spec*) [[ -e $environment/has-package ]] ;;
"-m venv "*) mkdir -p "$3/bin" && cp "$0" "$3/bin/python" ;;
"-m pip --version") ;;
"-m torchtitan_ext.machine.gpus "*) [[ -z $OLD_DRIVER ]] || { echo "too old for torch $3" >&2; exit 1; } ;;
"-m pip show torch") [[ -e $environment/has-package ]] ;;
"-m pip install "*)
    echo "install ${*:5}"
    [[ -z $INTERRUPT ]] && touch "$environment/has-package" || exit 1
    [[ $* != *"[test]" ]] || touch "$environment/has-test-extra" ;;
*) echo "${environment##*/} in ${PWD##*/}: $(printf '<%s>' "${@:2}")" ;;
esac
"""
FIRST_INSTALL = "install --constraint scripts/constraints.txt --editable ."
DEFAULT_RUN = "in elsewhere: <torchtitan_ext><train><debug_model.toml>"


@pytest.fixture
def run(tmp_path):
    clone, tools = tmp_path / "my clone", tmp_path / "system" / "bin"
    shutil.copytree(REPOSITORY / "scripts", clone / "scripts")
    for name in ("run_train.sh", "run_llama_train.sh", "run_tests.sh", "pyproject.toml"):
        shutil.copy(REPOSITORY / name, clone, follow_symlinks=False)
    (tmp_path / "elsewhere").mkdir()
    tools.mkdir(parents=True)
    for name in ("bash", "cksum", "cp", "dirname", "mkdir", "readlink", "rm", "sed", "touch"):
        (tools / name).symlink_to(shutil.which(name))
    (tools / "python3").write_text(FAKE_PYTHON)
    (tools / "python3").chmod(0o755)

    def run(script, *arguments, status=0, **variables):
        result = subprocess.run(
            [f"../my clone/{script}", *arguments],
            cwd=tmp_path / "elsewhere",
            env={"PATH": str(tools), **variables},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert result.returncode == status, result.stdout
        return [line for line in result.stdout.splitlines() if not line.startswith("Installing")]

    return run


def test_the_first_run_installs_and_the_second_does_not(run):
    assert run("run_train.sh") == [FIRST_INSTALL, f".venv {DEFAULT_RUN}"]
    assert run("run_llama_train.sh", "--job.description", "a b", CONFIG_FILE="my file.toml", NGPU="2") == [
        ".venv in elsewhere: <torchtitan_ext><train><my file.toml><--nproc><2><--job.description><a b>"
    ]


def test_an_active_environment_with_the_package_is_used(run, tmp_path):
    (tmp_path / "system" / "has-package").touch()
    assert run("run_train.sh") == [f"system {DEFAULT_RUN}"]
    assert not (tmp_path / "my clone" / ".venv").exists()


def test_an_interrupted_install_is_taken_up(run, tmp_path):
    assert "again" in run("run_train.sh", status=1, INTERRUPT="1")[-1]
    packages = tmp_path / "my clone/.venv/lib/python3.11/site-packages"
    for name in ("half.dist-info", "whole.dist-info"):
        (packages / name).mkdir(parents=True)
    (packages / "whole.dist-info" / "INSTALLER").touch()
    assert run("run_train.sh") == [FIRST_INSTALL, f".venv {DEFAULT_RUN}"]
    assert [path.name for path in packages.iterdir()] == ["whole.dist-info"]


def test_new_dependencies_are_installed_but_torch_is_kept(run, tmp_path):
    run("run_train.sh")
    project = tmp_path / "my clone" / "pyproject.toml"
    project.write_text(project.read_text().replace("dependencies = [", 'dependencies = ["new",'))
    assert run("run_train.sh") == ["install --editable .", f".venv {DEFAULT_RUN}"]


def test_a_torch_that_could_not_use_the_gpus_is_not_downloaded(run):
    assert run("run_train.sh", status=1, OLD_DRIVER="1")[0] == "Error: too old for torch 2.13.0"
    assert run("run_train.sh", "--job.device", "cpu", OLD_DRIVER="1")[0] == FIRST_INSTALL


def test_an_old_python_is_refused(run):
    (message,) = run("run_train.sh", status=1, TOO_OLD="1")
    assert "needs Python 3.11 or later, but found Python 3.9.2" in message


def test_run_tests_adds_the_extra_once_and_passes_its_arguments_on(run):
    run("run_train.sh")
    assert run("run_tests.sh", "-k", "a or b") == [
        "install --editable .[test]",
        ".venv in my clone: <pytest><-n><auto><--dist><worksteal><-k><a or b>",
    ]
    assert run("run_tests.sh", "--gpu") == [".venv in my clone: <pytest><-m><gpu><--gpu>"]


def test_the_stubs_tests_get_an_environment_of_their_own_unless_torch_is_built_for_cuda(run, tmp_path):
    run("run_train.sh")
    install, call = run("run_tests.sh", "--cuda-stub", OLD_DRIVER="1")
    assert install == "install --constraint scripts/constraints-cuda.txt liger-kernel --editable .[test]"
    assert call.startswith(".venv-cuda in my clone: <tests.stubcuda>") and call.endswith("<--cuda-stub>")
    assert run("run_tests.sh", "--cuda-stub") == [call]
    (tmp_path / "my clone/.venv/has-cuda").touch()
    install, call = run("run_tests.sh", "--cuda-stub")
    assert install == "install liger-kernel --editable .[test]" and call.startswith(".venv in my clone")
