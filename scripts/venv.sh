# Sourced by the other scripts: enters the checkout, and installs it into a virtual environment.
# TORCH=2.11.0 or TORCH=newest picks a torch release, PYTHON an interpreter, and VENV the environment's directory.
# With an older torch, TRANSFORMERS picks a release of that too.

cd "$(dirname "${BASH_SOURCE[0]}")/.."
VENV=${VENV:-.venv${TORCH:+-$TORCH}}
# Many tests start a process, and without cached bytecode each of those would spend 10 s compiling torch's sources.
unset PYTHONDONTWRITEBYTECODE

make_venv() {
  [ -x "$VENV/bin/pip" ] || "${PYTHON:-python3}" -m venv "$VENV"
}

uv_pip() {
  [ -x "$VENV/bin/uv" ] || "$VENV/bin/pip" install --quiet uv >&2
  "$VENV/bin/uv" pip "$@" --python "$VENV/bin/python"
}

stamp_of() {  # a copy of pyproject.toml as it was when this extra was installed
  echo "$VENV/installed-$1-${TORCH:-any}"
}

install_checkout() {  # takes pip's extras, as in "[test,lint]"
  local extras extra newest is_stale=
  extras="base $(tr '[],' ' ' <<< "${1:-}")"
  for extra in $extras; do
    cmp -s pyproject.toml "$(stamp_of "$extra")" || is_stale=1
  done
  if [ "$is_stale" ]; then
    echo "Installing into $VENV; torch is a download of a few GB." >&2
    make_venv
    if [ "${TORCH:-}" = newest ]; then
      # torch is resolved alone and then pinned, so that no other package's limits can hold it back unnoticed.
      newest=$(uv_pip compile --quiet --no-deps --no-header --no-annotate - <<< torch)
      uv_pip install --editable ".${1:-}" "$newest" >&2
    else
      "$VENV/bin/pip" install --editable ".${1:-}" ${TORCH:+"torch==$TORCH"} \
        ${TRANSFORMERS:+"transformers==$TRANSFORMERS"} >&2
    fi
    for extra in $extras; do
      cp pyproject.toml "$(stamp_of "$extra")"
    done
  fi
}
