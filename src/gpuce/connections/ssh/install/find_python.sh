# Runs $program with the first Python that suits gpuce, or else prints $marker, the system and what is wrong with each.
# $given is the only one to try, if it is set. The script itself is on standard input, so nothing may read that.

check='
import sys
if sys.version_info < (3, 11):
    sys.exit("is %d.%d" % sys.version_info[:2])
if sys.implementation.name != "cpython":
    sys.exit("is not CPython")
try:
    import ctypes, sqlite3, zlib
except ImportError as error:
    sys.exit("lacks %s" % error.name)
'
faults=

try() {
    path=$(command -v "$1") && [ -x "$path" ] || return 0
    # Python 2 has no -I.
    if fault=$("$path" -Esc "$check" 2>&1 </dev/null); then
        exec "$path" -Ic "$program" "$libraries" </dev/null
    fi
    case $fault in "is "* | "lacks "*) ;; *) fault="does not run" ;; esac
    case "$faults" in *"; $path $fault"*) ;; *) faults="$faults; $path $fault" ;; esac
}

try_on_path() {
    if [ -n "$given" ]; then
        try "$given"
    else
        # The one that was chosen before, perhaps with --python.
        try "$(readlink "$(dirname "$(readlink -f .local/share/gpuce/bin/gpuce)")/python")"
        for name in "$preferred" python3 python $(seq -f python3.%g 19 -1 11); do try "$name"; done
    fi
}

# A profile may read its input or start another shell, and tcsh takes -l only by itself.
login_variables() {
    limit=$(command -v timeout) && limit="$limit -s KILL 15"
    found=$($limit "$SHELL" -lc env </dev/null | grep -aE '^(PATH|LD_LIBRARY_PATH)=') ||
        found=$(echo env | $limit "$SHELL" -l | grep -aE '^(PATH|LD_LIBRARY_PATH)=')
    printf '%s\n' "$found"
} 2>/dev/null

if [ "$(uname -s)" = Linux ]; then
    case $given in "~/"*) given=$HOME/${given#"~/"} ;; esac
    libraries=
    try_on_path
    [ -n "$given" ] || for path in "$HOME"/*conda*/bin/python3 "$HOME"/*forge*/bin/python3 "$HOME"/*mamba*/bin/python3 \
        /opt/conda/bin/python3 "$HOME"/.local/share/uv/python/*/bin/python3 "$HOME"/.pyenv/versions/3.1[1-9]*/bin/python3; do
        try "$path"
    done

    # A module's Python is on the PATH only after a login, and may need that login's libraries.
    login=$(login_variables)
    PATH=$(printf '%s\n' "$login" | sed -n 's/^PATH=//p' | tail -n 1):$PATH
    PATH=${PATH#:}
    try_on_path
    libraries=$(printf '%s\n' "$login" | sed -n 's/^LD_LIBRARY_PATH=//p' | tail -n 1)
    [ -z "$libraries" ] || { export LD_LIBRARY_PATH="$libraries"; try_on_path; }
fi
printf '\n%s %s\n' "$marker" "$(uname -s)$faults"
