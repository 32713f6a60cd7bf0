# The held-open shell's side of a command: report on the last one, and fetch the next.
#
# A command may define functions named like builtins, hence `builtin` throughout.
#
# 200: commands   201: their output   202: the folder and variables to start the next shell with
# 199: as 202, but open during a command too, in a shell that may not look into PID 1

__mf_mark= __mf_busy= __mf_flags=

__mf_return() { builtin return "$1"; }

__mf_save() {
    builtin printf '\036%sbegin\n' "$__mf_mark"
    builtin export -p
    builtin printf 'builtin cd -- %q\nOLDPWD=%q\n\036%s%s\n' "${PWD-}" "${OLDPWD-}" "$__mf_mark" "$1"
}

__mf_fetch() {
    builtin local LC_ALL=C IFS= TMOUT= __mf_size
    builtin read -r __mf_mark && builtin read -r __mf_size && builtin read -r -N "$__mf_size" __mf_command
}

# For a checkpoint. It is no command, so it leaves $? alone. It ends with 1 if no `cd` leads to its folder.
__mf_describe() {
    builtin printf '\036%sbegin\n' "$__mf_mark"
    builtin declare -p
    builtin printf '\0'
    builtin declare -f
    builtin printf '\0builtin cd -- %q\nOLDPWD=%q\n' "${PWD-}" "${OLDPWD-}"
    builtin local __mf_place __mf_ending=ready
    for ((__mf_place = ${#DIRSTACK[@]} - 1; __mf_place > 0; __mf_place--)); do
        builtin printf 'builtin pushd -n -- %q\n' "${DIRSTACK[__mf_place]}"
    done
    builtin umask -p; builtin trap -p; builtin alias -p; builtin shopt -p; builtin set +o
    [[ ${PWD-} -ef . ]] || __mf_ending=1
    builtin printf '%s\n\036%s%s\n' "${__mf_flags:+builtin set -$__mf_flags}" "$__mf_mark" "$__mf_ending"
}

# Succeeds when there are no more commands. That way round, `set -n` ends the loop and does not spin it.
__mf_next() {
    __mf_status=$? __mf_busy= __mf_flags=${-//[^ax]/}
    builtin set +ax
    if [[ $__mf_mark ]]; then
        builtin printf '\036%s%s\n' "$__mf_mark" "$__mf_status" >&201
        __mf_save ready >&202
    fi
    while __mf_fetch <&200 || builtin return 0; [[ $__mf_command == __mf_describe ]]; do __mf_describe >&202; done
    __mf_command=${__mf_flags:+builtin set -$__mf_flags; }$__mf_command
    __mf_busy=1
    builtin printf '\036%sbegin\n' "$__mf_mark" >&201
    ((0))
}

# After a time-out, a DEBUG trap leaves each function (status 2) and loop, and skips all else on the way to __mf_next.
__mf_unwind='
if [[ ${FUNCNAME-} && $FUNCNAME != source ]]; then __mf_return 2
elif [[ $BASH_COMMAND == __mf_next ]]; then builtin trap - DEBUG; builtin shopt -u extdebug
else ! builtin break
fi'
trap '[[ -z $__mf_busy ]] || { builtin shopt -s extdebug; builtin trap "$__mf_unwind" DEBUG; }' RTMAX

trap '{ __mf_save exiting >/proc/1/fd/4 || __mf_save exiting >&199; } 2>&-' EXIT
