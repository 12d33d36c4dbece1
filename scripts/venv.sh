# Sourced by the other scripts: enters the checkout, and installs it into a virtual environment.
# TORCH=2.11.0 picks a torch release, PYTHON an interpreter, and VENV the environment's directory.

cd "$(dirname "${BASH_SOURCE[0]}")/.."
VENV=${VENV:-.venv${TORCH:+-$TORCH}}

install_checkout() {  # takes pip's extras, as in "[test]"
  local stamp="$VENV/installed${1:-}-${TORCH:-any}"
  if ! cmp -s pyproject.toml "$stamp"; then
    echo "Installing into $VENV; torch is a download of a few GB." >&2
    [ -x "$VENV/bin/pip" ] || "${PYTHON:-python3}" -m venv "$VENV"
    "$VENV/bin/pip" install --editable ".${1:-}" ${TORCH:+"torch==$TORCH"} >&2
    cp pyproject.toml "$stamp"
  fi
}
