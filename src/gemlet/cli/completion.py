"""`gemlet completion`: a script for a shell, and the words that the script asks for at each press of Tab."""

import re
from typing import Annotated, Any, Literal

import typer

from gemlet.cli import COMMANDS, command_group

# Each passes the words after `gemlet`, up to the cursor, and gets lines of a word, a tab and its meaning. With no
# lines, the shell offers files.
_SCRIPTS = {
    "bash": r"""
_gemlet() {
    local line=${COMP_LINE:0:COMP_POINT} words word rest
    read -ra words <<< "$line"  # COMP_WORDS is also split at the colon of gemma3:1b
    [[ $line == *[[:space:]] ]] && words+=("")
    local current=${words[${#words[@]}-1]}
    local kept=${current%"$2"}
    COMPREPLY=()
    while IFS=$'\t' read -r word rest; do
        [[ $word ]] && COMPREPLY+=("${word#"$kept"}")
    done <<< "$(gemlet completion bash -- "${words[@]:1}" 2>/dev/null)"
    return 0
}
complete -o default -F _gemlet gemlet
""",
    "zsh": r"""
_gemlet() {
    local -a found
    found=(${(f)"$(gemlet completion zsh -- "${(@)words[2,CURRENT]}" 2>/dev/null)"})
    if (( $#found )); then
        found=("${(@)found//:/\\:}")
        found=("${(@)found/$'\t'/:}")
        _describe gemlet found
    else
        _files
    fi
}
(( $+functions[compdef] )) || { autoload -Uz compinit && compinit }
compdef _gemlet gemlet
""",
    "fish": r"""
function __gemlet_complete
    set -l current (commandline -ct)
    set -l before (commandline -opc)
    set -e before[1]
    set -l found (gemlet completion fish -- $before "$current" 2>/dev/null)
    if set -q found[1]
        printf '%s\n' $found
    else
        __fish_complete_path "$current"
    end
end
complete -c gemlet -f -a '(__gemlet_complete)'
""",
}
_PLAIN_WORD = re.compile(r"[\w./:@+=-]+")  # which no shell needs quoted


def command(
    shell: Annotated[Literal["bash", "zsh", "fish"], typer.Argument(metavar="SHELL", help="bash, zsh or fish.")],
    words: Annotated[
        list[str] | None, typer.Argument(metavar="WORD...", help="The script passes these at each press of Tab.")
    ] = None,
) -> None:
    """Print a script with which the Tab key completes commands, options and models' names.

    \b
        eval "$(gemlet completion bash)"    # in ~/.bashrc
        eval "$(gemlet completion zsh)"     # in ~/.zshrc
        gemlet completion fish | source     # in ~/.config/fish/config.fish
    """
    if not words:
        print(_SCRIPTS[shell].strip())
        return
    *before, current = words
    for word, meaning in _candidates(before, current).items():
        if word.startswith(current) and _PLAIN_WORD.fullmatch(word):
            print(f"{word}\t{meaning}" if meaning else word)


def _candidates(before: list[str], current: str) -> dict[str, str]:
    if before in ([], ["help"]):
        return COMMANDS | {"--help": "", "--version": ""} if current.startswith("-") else COMMANDS
    if before[0] not in COMMANDS or "--" in before:
        return {}
    chosen: Any = command_group(before[0])
    while hasattr(chosen, "commands"):
        if not before:
            return {name: one.get_short_help_str(80) for name, one in chosen.commands.items()}
        name, *before = before
        chosen = chosen.commands.get(name)
    if chosen is None:
        return {}
    options = {flag: one for one in chosen.params for flag in (*one.opts, *one.secondary_opts) if flag[0] == "-"}
    valued = {flag: one for flag, one in options.items() if not one.is_flag}
    if before and before[-1] in valued:
        return _values(valued[before[-1]])
    flag, equals, _ = current.partition("=")
    if equals and flag in valued:
        return {f"{flag}={value}": meaning for value, meaning in _values(valued[flag]).items()}
    if current.startswith("-"):
        return {flag: (one.help or "").partition("  [")[0] for flag, one in options.items()} | {"--help": ""}
    given = sum(word[:1] != "-" and previous not in valued for previous, word in zip(["", *before], before))  # noqa: B905
    for one in chosen.params:
        if one.param_type_name == "argument":
            if one.nargs < 0 or not given:
                return _values(one)
            given -= 1
    return {}


def _values(parameter: Any) -> dict[str, str]:
    if "MODEL" in (parameter.metavar or ""):
        from gemlet.cli.options import model_names

        return model_names()
    return dict.fromkeys(map(str, getattr(parameter.type, "choices", ())), "")
