# Completion of gpuce for fish: gpuce completion fish > ~/.config/fish/completions/gpuce.fish
function __gpuce_complete
    set -l words (commandline -opc)
    set -l current (commandline -ct)
    set -e words[1]
    set -l lines (command gpuce completion -- $words "$current" 2>/dev/null </dev/null)
    switch "$lines[1]"
        case files
            __fish_complete_path "$current"
        case folders
            __fish_complete_directories "$current"
        case programs
            __fish_complete_path "$current"
            __fish_complete_command
        case words
            set -e lines[1]
            string join \n -- $lines
    end
end

complete --command gpuce --erase
complete --command gpuce --no-files --keep-order --arguments '(__gpuce_complete)'
