# Sourced by the other scripts: enters the checkout, and installs it into a virtual environment.
# TORCH=2.11.0 or TORCH=newest picks a torch release, PYTHON an interpreter, and VENV the environment's directory.

cd "$(dirname "${BASH_SOURCE[0]}")/.."
VENV=${VENV:-.venv${TORCH:+-$TORCH}}

make_venv() {
  [ -x "$VENV/bin/pip" ] || "${PYTHON:-python3}" -m venv "$VENV"
}

uv_pip() {
  [ -x "$VENV/bin/uv" ] || "$VENV/bin/pip" install --quiet uv >&2
  "$VENV/bin/uv" pip "$@" --python "$VENV/bin/python"
}

install_checkout() {  # takes pip's extras, as in "[test]"
  local stamp="$VENV/installed${1:-}-${TORCH:-any}" newest
  if ! cmp -s pyproject.toml "$stamp"; then
    echo "Installing into $VENV; torch is a download of a few GB." >&2
    make_venv
    if [ "${TORCH:-}" = newest ]; then
      # torch is resolved alone and then pinned, so that no other package's limits can hold it back unnoticed.
      newest=$(uv_pip compile --quiet --no-deps --no-header --no-annotate - <<< torch)
      uv_pip install --editable ".${1:-}" "$newest" >&2
    else
      "$VENV/bin/pip" install --editable ".${1:-}" ${TORCH:+"torch==$TORCH"} >&2
    fi
    cp pyproject.toml "$stamp"
  fi
}
