# Completion of gpuce for bash. In ~/.bashrc: eval "$(gpuce completion bash)"
_gpuce() {
    local rest=${COMP_LINE-${COMP_WORDS[*]}} piece=${2-${COMP_WORDS[COMP_CWORD]}} words=() i word kind remark
    rest=${rest:0:${COMP_POINT-${#rest}}}
    # Bash has also split the words at : and =, so those that had no space before them are joined again.
    for ((i = 0; i <= COMP_CWORD; i++)); do
        word=${COMP_WORDS[i]}
        ((i < COMP_CWORD)) || word=${rest#"${rest%%[![:space:]]*}"}
        if ((i == 0)) || [[ $rest == [[:space:]]* ]]; then
            words+=("$word")
        else
            words[${#words[@]} - 1]+=$word
        fi
        rest=${rest#*"$word"}
    done

    # It replaces only the last piece of a word.
    local kept=${words[${#words[@]} - 1]%"$piece"} explained=()
    COMPREPLY=()
    {
        read -r kind
        while IFS=$'\t' read -r word remark; do
            COMPREPLY+=("${word#"$kept"}")
            explained+=("$word${remark:+  ($remark)}")
        done
    } < <(command gpuce completion -- "${words[@]:1}" 2>/dev/null </dev/null)

    case $kind in
    files) compopt -o default 2>/dev/null ;;
    folders) compopt -o dirnames 2>/dev/null ;;
    programs)
        compopt -o filenames 2>/dev/null
        while IFS= read -r word; do COMPREPLY+=("$word"); done < <(compgen -c -f -- "$piece")
        ;;
    # At a second Tab, bash only lists them, so a remark never reaches the command line.
    *) if [[ ${COMP_TYPE-} == 63 ]] && ((${#explained[@]} > 1)); then COMPREPLY=("${explained[@]}"); fi ;;
    esac
    return 0
}
complete -F _gpuce gpuce
