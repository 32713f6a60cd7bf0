# PID 1 of every sandbox: starts, watches and stops commands at the host's request. A verifier may get a second one.
#
# The kernel lets nothing inside a sandbox kill or stop its PID 1. Watching and stopping use builtins alone, so they
# work when no process can start. Names begin with mf_ to stay clear of the image's variables.
#
# 0: requests   3: the held-open shell's output   4: every other reply   9: /dev/null
# 5: to the held-open shell   6, 7: the ends of the newest pipe   199: to the fence, if there is one

exec 3>&1 4>&2 9<>/dev/null >&9 2>&9
trap '' HUP INT QUIT TERM PIPE
mf_tools=/usr/bin:/bin:/usr/sbin:/sbin:$PATH
mf_shell= mf_job= mf_relay= mf_drain= mf_fence= mf_old= mf_state=4
mf_switch=() mf_identity=() # The command that changes to the next child's user, and that user's variables

mf_say() { printf '\036%s%s\n' "$1" "$2"; }

mf_receive() {
    local LC_ALL=C
    mf_text=
    (($1 == 0)) || IFS= read -r -N "$1" mf_text
}

mf_pipe() { exec 8<> <(:) && exec 6</dev/fd/8 7>/dev/fd/8 8>&-; }

# Runs first in each child that is to run a task's code.
mf_enter() {
    trap - HUP INT QUIT TERM PIPE
    echo 1000 >/proc/self/oom_score_adj # When memory runs out, anything goes before PID 1.
    cd -- "$mf_workdir" || cd /
    unset OLDPWD
    export "${mf_identity[@]}" "${mf_variables[@]}" "$@"
    mf_bash=(-a bash "$BASH")
    [[ $mf_switch ]] && mf_bash=("${mf_switch[@]}" "$BASH")
}

# Lets another user open one of our pipes again, as `echo >/dev/stderr` does.
mf_share() { PATH=$mf_tools chmod a+rw "/proc/self/fd/$1"; }

# A shell that is not root's reports through a relay, which stands still while a command runs apart. So it cannot write
# into that command's output.
mf_fence_shell() {
    mf_share 3
    mf_pipe
    PATH=$mf_tools cat <&6 >&4 7>&- &
    mf_fence=$! mf_state=199
    exec 199>&7 6<&- 7>&-
}

mf_remember_processes() {
    local mf_all=(/proc/[0-9]*) IFS=' '
    mf_old=" ${mf_all[*]} "
}

# Whether a process comes from the current job. One that has lost its parent does if it is new.
mf_is_from_job() {
    local mf_pid=$1 mf_stat
    while [[ $mf_old != *" /proc/$mf_pid "* ]]; do
        mf_stat=
        read -r -d '' mf_stat <"/proc/$mf_pid/stat"
        mf_stat=${mf_stat##*) }
        [[ $mf_stat ]] || { [[ $mf_pid != "$1" ]]; return; }
        mf_stat=${mf_stat#* }
        mf_pid=${mf_stat%% *}
        [[ $mf_pid == 1 || $mf_pid == "$mf_job" ]] && return 0
    done
    return 1
}

# Freezes before it kills, so that a fork bomb cannot refill the room that the dead leave.
mf_kill_job() {
    local mf_path mf_found=1 mf_rounds=0
    local -a mf_frozen=()
    while ((mf_found && mf_rounds++ < 50)); do
        mf_found=0
        for mf_path in /proc/[0-9]*; do
            mf_path=${mf_path#/proc/}
            [[ -z ${mf_frozen[mf_path]} ]] && mf_is_from_job "$mf_path" || continue
            kill -STOP "$mf_path"
            mf_frozen[mf_path]=1 mf_found=1
        done
    done
    kill -KILL "${!mf_frozen[@]}"
}

mf_ping() { mf_say "$1" 0 >&4; }

# MARK PATH
mf_print() {
    mf_text=
    [[ -f $2 ]] && read -r -N 1000000 mf_text <"$2"
    mf_say "$1" begin && printf %s "$mf_text" && mf_say "$1" 0
} >&4

# MARK. Reports the CPU time of all processes so far, in ticks, and how many other threads want a CPU now.
mf_say_load() {
    local mf_path mf_stat mf_mark=$1 mf_ticks=0 mf_runnable=0
    for mf_path in /proc/[0-9]*; do
        mf_stat=
        read -r -d '' mf_stat <"$mf_path/stat"
        [[ $mf_stat ]] || continue
        set -- ${mf_stat##*) }
        ((mf_ticks += ${12} + ${13} + ${14} + ${15}))
        if ((${18} < 2)); then
            [[ $1 == R && $mf_path != "/proc/$$" ]] && ((++mf_runnable))
        else
            for mf_path in "$mf_path"/task/*; do
                read -r mf_stat <"$mf_path/stat" && [[ $mf_stat == *') R '* ]] && ((++mf_runnable))
            done
        fi
    done
    mf_say "$mf_mark" "load$mf_ticks,$mf_runnable" >&3
}

# PID... Whether no process but these exists. One that keeps forking could slip through the list, so none may start.
mf_has_only() {
    local mf_path mf_before mf_after
    read -r _ _ _ _ mf_before </proc/loadavg
    for mf_path in /proc/[0-9]*; do
        [[ " 1 $* " == *" ${mf_path#/proc/} "* ]] || return
    done
    read -r _ _ _ _ mf_after </proc/loadavg
    [[ $mf_before == "$mf_after" ]]
}

# MARK. Answers 0 if no process of the task's is left, 1 if the shell was kept since others run, and 2 if only they do.
mf_end_shell_if_alone() {
    mf_has_only $mf_fence $mf_shell $mf_drain || { mf_say "$1" 1; return; }
    kill -KILL $mf_shell $mf_drain
    [[ $mf_shell$mf_drain ]] && wait $mf_shell $mf_drain
    mf_shell= mf_drain=
    mf_has_only $mf_fence
    mf_say "$1" $((2 * $?))
} >&4

# MARK SCRIPT ARGUMENT...
mf_do() {
    mf_say "$1" begin
    (PATH=$mf_tools mf_script=$2 && shift 2 && eval "$mf_script")
    mf_say "$1" $?
} >&4 2>&4

# MARK SIZE FOLDER SWITCH..., followed by the tar file. It has a pipe of its own, as it may be another user's process.
mf_unpack() {
    mf_say "$1" begin
    (
        PATH=$mf_tools
        unset TAR_OPTIONS
        head -c "$2" | {
            mf_text=$(exec 2>&1 3>&- 4>&- 5>&- && "${@:4}" mkdir -p -- "$3" && "${@:4}" tar -xof - -C "$3")
            mf_status=$?
            printf %s "$mf_text"
            cat >&9
            exit $mf_status
        }
    )
    mf_say "$1" $?
} >&4 2>&4

# One line, so that errors count a command's lines from 1. The `for` takes a stray `break`, and $? carries over.
mf_loop='read -rd "" -u 200 __mf; eval "$__mf"; until __mf_next; do for __mf in 1; do __mf_return $__mf_status && ((1));'
mf_loop+=' builtin eval -- "$__mf_command" >&201 2>&1 200<&- 201>&- 202>&-; done; done'

# SIZE [-c], followed by the new shell's functions. With -c it starts with no variables, as it is about to be sent some.
mf_start_shell() {
    mf_receive "$1"
    [[ $mf_shell ]] && kill -KILL "$mf_shell"
    exec 5>&-
    mf_pipe
    set -m # Gives it a process group of its own, and leaves SIGINT working.
    (
        mf_enter
        exec $2 "${mf_bash[@]}" -c "$mf_loop" bash 200<&6 201>&3 202>&$mf_state <&9 3>&- 4>&- 6<&- 7>&- 9>&-
    ) &
    mf_shell=$!
    set +m
    exec 5>&7 6<&- 7>&-
    printf '%s\0' "$mf_text" >&5
}

# MARK SIZE, followed by the command
mf_run() {
    mf_receive "$2"
    mf_job=$mf_shell
    mf_remember_processes
    kill -CONT "$mf_shell" $mf_fence
    if (($2 < 4000)); then
        printf '%s\n%s\n%s' "$1" "$2" "$mf_text" >&5
    else # It may not fit in the pipe, and PID 1 must never wait for the shell.
        printf '%s\n%s\n%s' "$1" "$2" "$mf_text" >&5 &
    fi
}

mf_check_run() {
    kill -0 "$mf_shell" && { mf_say_load "$1"; return; }
    wait "$mf_shell"
    mf_say "$1" "died$?" >&3
    mf_say "$1" died >&$mf_state
}

mf_stop_run() {
    kill -STOP "$mf_shell"
    mf_kill_job
    mf_say "$1" late >&3
    kill -RTMAX "$mf_shell"
    kill -CONT "$mf_shell"
}

mf_kill_shell() {
    kill -KILL "$mf_shell"
    mf_kill_job
}

# A command that runs apart writes to a pipe of its own, so what it leaves running can be cut off from later replies.
mf_start_relay() {
    PATH=$mf_tools cat <&6 >&4 5>&- 7>&- &
    mf_relay=$!
}

# The mark comes through a pipe, since anyone can read a process's arguments.
mf_once='IFS= read -ru 3 __mf; printf "\036%sbegin\n" "$__mf"; LC_ALL=C read -rN "$1" -u 3 __mf; shift; exec 3<&-;'
mf_once+=' eval -- "$__mf"'

# MARK SIZE NAME=VALUE..., followed by the command
mf_apart() {
    mf_receive "$2"
    [[ $mf_fence ]] && kill -STOP "$mf_fence"
    mf_pipe
    [[ $mf_switch ]] && mf_share 7
    mf_start_relay
    mf_remember_processes
    set -m
    (
        exec <&9 3>&- 4>&- 5>&- 6<&- 199>&-
        (
            exec 3< <(printf '%s\n%s' "$1" "$mf_text" 7>&-)
            mf_enter "${@:3}"
            exec "${mf_bash[@]}" -c "$mf_once" bash "$2" >&7 2>&7 7>&- 9>&-
        )
        mf_say "$1" $? >&7
    ) &
    mf_job=$!
    set +m
}

# MARK WORD. It goes through the relay if there is one, so as to come after the output.
mf_end_apart() {
    if kill -CONT "$mf_relay"; then mf_say "$1" "$2" >&7; else mf_say "$1" "$2" >&4; fi
}

mf_check_apart() {
    if kill -0 "$mf_job"; then
        kill -CONT "$mf_relay" || mf_start_relay
        mf_say_load "$1"
    else
        wait "$mf_job"
        mf_end_apart "$1" $?
    fi
}

mf_stop_apart() {
    mf_kill_job
    mf_end_apart "$1" late
}

mf_leave_apart() {
    kill -KILL "$mf_relay"
    wait "$mf_relay"
    PATH=$mf_tools cat <&6 >&9 3>&- 4>&- 5>&- 7>&- &
    mf_drain=$!
    exec 6<&- 7>&-
}

# A line without the key is the rest of a broken upload, or something written to /proc/1/fd/0.
while IFS= read -r mf_request; do
    [[ $mf_request == "$mf_key "* ]] && eval "${mf_request#* }"
done
exit 0
