#compdef gpuce
# Completion of gpuce for zsh. In ~/.zshrc: eval "$(gpuce completion zsh)"
_gpuce() {
    local -a lines offered
    local line word remark
    lines=("${(@f)$(command gpuce completion -- "${(@Q)words[2,CURRENT-1]}" "${(Q)PREFIX}" 2>/dev/null </dev/null)}")
    [[ $lines[1] == words ]] || compset -P 1 '--[^=]##='
    case $lines[1] in
    files) _files ;;
    folders) _files -/ ;;
    programs) _alternative 'commands:program:_command_names -e' 'files:file:_files' ;;
    *)
        for line in "${(@)lines[2,-1]}"; do
            word=${line%%$'\t'*} remark=${line#*$'\t'}
            offered+=("${word//:/\\:}${remark:+:${remark//\\/\\\\}}")
        done
        _describe -V gpuce offered
        ;;
    esac
}

if [[ $funcstack[1] == _gpuce ]]; then
    # It was saved as _gpuce in a folder of $fpath.
    _gpuce "$@"
else
    (($+functions[compdef])) || { autoload -Uz compinit && compinit -i }
    compdef _gpuce gpuce
fi
