#!/usr/bin/env bash
# Installs Arc into .venv beside this script, unless that is done already, then runs it.
#
#   ./install.sh serve [OPTIONS]      any arc command, with its options
#   ./install.sh --test [ARGUMENTS]   the tests, on every core; the arguments go to pytest
#   ./install.sh                      only the set-up
#
# PYTHON names the interpreter (default: python3). All output of the set-up goes to stderr.
set -euo pipefail

root=$(cd -- "$(dirname -- "$(readlink -f -- "${BASH_SOURCE[0]}")")" && pwd)
venv=$root/.venv
python=${PYTHON:-python3}

say() { printf 'install.sh: %s\n' "$*" >&2; }
die() {
    say "$*"
    exit 1
}
pip_install() {
    "$venv/bin/python" -m pip install --no-input --disable-pip-version-check "$@" ||
        die "pip failed, for the reason above. Running this script again is safe."
}

# Sets driver_cuda to the major version of the newest CUDA that the driver runs; empty without a GPU.
# Sets blackwell if any GPU is of that generation or a later one, which needs a torch for CUDA 12.8.
check_driver() {
    driver_cuda='' blackwell=''
    if ! command -v nvidia-smi >/dev/null; then
        say "no NVIDIA driver found: Arc will run on the CPU"
    elif ! report=$(nvidia-smi 2>&1); then
        say "nvidia-smi fails, so Arc will run on the CPU: ${report%%$'\n'*}"
    else
        driver_cuda=$(sed -n 's/.*CUDA.* Version: *\([0-9][0-9]*\).*/\1/p' <<<"$report")
        [[ ${driver_cuda:-0} -ge 12 ]] || die "this NVIDIA driver does not run CUDA 12: Arc needs driver 525 or newer"
        command -v "${CC:-gcc}" >/dev/null || command -v clang >/dev/null ||
            die "Triton needs a C compiler to launch kernels: install gcc"
        include=$("$python" -c 'import sysconfig; print(sysconfig.get_path("include", "posix_prefix"))')
        [[ -f $include/Python.h ]] ||
            die "Triton needs Python.h to launch kernels, and $include has none: on Debian or Ubuntu, install ${include##*/}-dev"
        blackwell=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader | grep '^1[0-9]\.') || true
    fi
}

# Prints the folder in which interpreter $1 finds torch, if that torch is new enough and suits the machine.
usable_torch() {
    "$1" - "$driver_cuda" "$blackwell" <<'PYTHON'
import importlib.util, pathlib, runpy, sys

spec = importlib.util.find_spec("torch")
if spec is None or spec.origin is None:
    sys.exit(1)
package = pathlib.Path(spec.origin).parent
build = runpy.run_path(str(package / "version.py"))
if [int(part) for part in build["__version__"].split(".")[:2]] < [2, 11]:
    sys.exit(1)
driver_cuda, blackwell = sys.argv[1:]
cuda = [int(part) for part in (build["cuda"] or "0").split(".")]
if (driver_cuda and not 0 < cuda[0] <= int(driver_cuda)) or (blackwell and cuda < [12, 8]):
    sys.exit(1)
print(package.parent)
PYTHON
}

check_disk() {
    free_mb=$(df -Pm -- "$root" | awk 'NR == 2 { print $4 }')
    [[ $free_mb -ge $1 ]] || die "the set-up needs $1 MB in $root, and only $free_mb MB are free"
}

make_venv() {
    "$venv/bin/python" -m pip --version >/dev/null 2>&1 && return
    say "creating $venv"
    "$python" -m venv --clear "$venv" >/dev/null 2>&1 && return
    # Debian and Ubuntu ship venv without the part that installs pip.
    "$python" -m venv --clear --without-pip "$venv" &&
        "$python" -m pip --python "$venv/bin/python" install --quiet --no-input pip && return
    die "cannot create a virtual environment; on Debian or Ubuntu, install python3-venv"
}

install_torch_for() {
    # Debian 12's pip 23.0.1 discards the wheels of this index whose names it spells otherwise.
    pip_install 'pip>=24'
    pip_install "torch==$2" --index-url "https://download.pytorch.org/whl/$1"
}

provide_torch() {
    usable_torch "$venv/bin/python" >/dev/null && return
    # A path file, since --system-site-packages would miss a torch that is in a virtual environment itself.
    link=$("$venv/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/reused-torch.pth
    rm -f -- "$link"
    "$venv/bin/python" -m pip uninstall --quiet --yes torch 2>/dev/null
    if [[ -n $installed_torch ]]; then
        say "reusing the torch in $installed_torch"
        printf '%s\n' "$installed_torch" >"$link"
    elif [[ $driver_cuda != 12 ]]; then
        pip_install torch==2.13.0
    elif [[ -n $blackwell ]]; then
        # The default build needs CUDA 13, and the CUDA 12.6 one has no code for Blackwell.
        install_torch_for cu128 2.11.0
    else
        install_torch_for cu126 2.13.0
    fi
}

set_up() {
    [[ $(uname -s) == Linux ]] || die "Arc runs on Linux only, as Triton does"
    command -v "$python" >/dev/null || die "$python was not found: install Python 3.10 or newer, or set PYTHON"
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))' ||
        die "Arc needs Python 3.10 or newer, not $("$python" -V 2>&1): set PYTHON to a newer one"
    check_driver
    installed_torch=$(usable_torch "$python") || true
    if [[ -n $installed_torch ]] || usable_torch "$venv/bin/python" >/dev/null 2>&1; then
        check_disk 1500
    else
        check_disk 8000
    fi
    make_venv
    provide_torch
    requirements=(--editable "$root$1")
    # A CUDA torch pins its own Triton. A CPU torch brings none, so take the one that the kernels are tuned on.
    if [[ $("$venv/bin/python" -m pip show torch 2>/dev/null) != *Requires:*triton* ]]; then
        requirements+=('triton==3.6.*')
    fi
    pip_install "${requirements[@]}"
}

extras=
[[ ${1:-} == --test ]] && extras='[test,lint]'
# The set-up is redone when the requirements, this script, the folder, the driver or the kind of GPU have changed.
state=$({
    cat -- "$root/pyproject.toml" "$root/install.sh" /proc/driver/nvidia/version 2>/dev/null || true
    grep -h '^Model' /proc/driver/nvidia/gpus/*/information 2>/dev/null | sort -u || true
    echo "$root"
} | cksum)

exec 9<"$root"
# `./install.sh serve &` followed by `./install.sh wait` must not install twice at once.
if command -v flock >/dev/null; then flock 9 || true; fi
if [[ ! -x $venv/bin/python || $(cat -- "$venv/installed" 2>/dev/null) != "$state$extras"* ]]; then
    set_up "$extras" >&2 </dev/null
    printf '%s\n' "$state$extras" >"$venv/installed"
fi
exec 9<&-

if [[ $# -eq 0 ]]; then
    say "ready. Put arc on your PATH with: source $(printf %q "$venv/bin/activate")"
elif [[ $1 == --test ]]; then
    cd -- "$root"
    # The user's arguments come last, so that -n 2 or -q wins. tests/parallel.py shares out the tests.
    exec "$venv/bin/python" -m pytest -p tests.parallel --verbose \
        --numprocesses auto --dist loadgroup --no-loadscope-reorder "${@:2}"
else
    exec "$venv/bin/arc" "$@"
fi
