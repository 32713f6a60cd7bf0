# TERM PROMPT. Runs in a subshell of the held-open shell, and starts an interactive bash like it on a pseudo-terminal.
#
# 210: keys   211: the screen   212: the window's sizes   213: the new shell's start-up file

set +aeux

__mf_start_up() {
    local IFS=$'\n'
    printf '{\n'
    for __mf_name in $(compgen -v); do
        case $__mf_name in
        __mf* | _ | BASH* | COMP* | DIRSTACK | EPOCH* | FUNCNAME | GROUPS | HIST* | IFS | LINENO | PIPESTATUS) ;;
        EUID | PPID | *RANDOM | SECONDS | SHELLOPTS | UID) ;;
        *) declare -p "$__mf_name" ;;
        esac
    done
    printf '} 2>/dev/null\nshopt -s extglob\n'
    for __mf_name in $(compgen -A function -X '__mf*'); do declare -f "$__mf_name"; done
    alias
    printf 'export TERM=%q; PS1=%q; unset HISTFILE\n' "$1" "[$2] \\w\\$ "
    printf '%s\n' '(
        trap "" INT QUIT TSTP TTOU
        resize() { read -ru 212 rows columns && command -p stty rows "$rows" cols "$columns" </dev/tty; }
        resize && { while resize; do :; done & }
    ) 2>/dev/null; exec 212<&- 213<&-'
}

# Not a process substitution: `script` hangs if it has a child that it did not start.
exec 213<<<"$(__mf_start_up "$@")" <&210 >&211 2>&211 210<&- 211>&-
export TERM=$1
set -- "$BASH" --rcfile /dev/fd/213 -i
if __mf_program=$(PATH=/usr/bin:/bin type -P script); then
    SHELL=$BASH exec "$__mf_program" -qec "exec $*" /dev/null
elif __mf_program=$(PATH=/usr/bin:/usr/local/bin:$PATH type -P python3); then
    exec "$__mf_program" -Ic 'import os, pty, sys; sys.exit(os.WEXITSTATUS(pty.spawn(sys.argv[1:])))' "$@"
fi
printf 'This image has neither script nor python3 to make a terminal with. Pipe your commands in instead.\r\n'
exit 2
