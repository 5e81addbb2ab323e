"""What a tool can do, and the taint that reading its results leaves.

A log that declares its tools is believed. For the others, a table of names lets one policy cover
every agent. A name that is not in it has unknown capabilities, never harmless ones. A flag is
true, false or unknown (None), and only grows.
"""

import re
from collections.abc import Iterator
from functools import cache
from typing import Any, Literal

from msgspec.structs import replace

from retold.model.value import Value

Flag = bool | None


def either(a: Flag, b: Flag) -> Flag:
    """Three-valued OR: true beats unknown, and unknown beats false."""
    if a or b:
        return True
    return None if a is None or b is None else False


class Taint(Value, frozen=True, omit_defaults=False):
    """Whether private or untrusted content has been read. None is unknown."""

    private: Flag = False
    untrusted: Flag = False
    private_cause: str | None = None
    """The id of the call that first made the flag true, where that is known."""
    untrusted_cause: str | None = None
    inferred: bool = False
    """Guessed from tool kinds, because the log has no trust labels."""

    def merge(self, other: "Taint", cause: str | None = None) -> "Taint":
        private = either(self.private, other.private)
        untrusted = either(self.untrusted, other.untrusted)
        if private is self.private and untrusted is self.untrusted:
            return self
        return Taint(
            private,
            untrusted,
            self.private_cause if self.private or not private else other.private_cause or cause,
            self.untrusted_cause
            if self.untrusted or not untrusted
            else other.untrusted_cause or cause,
            self.inferred or other.inferred,
        )

    @property
    def both(self) -> Flag:
        """Whether private and untrusted content have both been read."""
        if self.private is False or self.untrusted is False:
            return False
        return True if self.private and self.untrusted else None


CLEAN = Taint()
UNKNOWN = Taint(None, None)
PRIVATE = Taint(private=True)


Kind = Literal["shell", "read", "write", "web", "agent", "other"]


class Capabilities(Value, frozen=True):
    """What a tool is declared to do. None is unknown."""

    private_data: Flag = False
    """Any result, even an error, is private."""
    untrusted_input: Flag = False
    """A result may come from outside."""
    external_send: Flag = False
    """The call can carry data out. An HTTP GET can."""
    destructive: Flag = False


class Profile(Value, frozen=True):
    """All that the fold needs to know about one call's tool."""

    kind: Kind
    taint: Taint
    """What reading a result adds."""
    sends: Flag
    unknown: bool = False
    """Neither its name nor the log gives its kind, so `other` may hide any kind."""


def _inferred(kind: Kind, private: Flag = False, outside: Flag = False) -> Profile:
    return Profile(kind, Taint(private, outside, inferred=True), sends=outside)


_BY_KIND: dict[Kind, Profile] = {
    "shell": _inferred("shell", private=True),
    "read": _inferred("read", private=True),
    "write": _inferred("write"),
    "web": _inferred("web", outside=True),
    # A subagent's own calls say what it read, and that reaches its parent.
    "agent": _inferred("agent"),
    "other": _inferred("other", None, None),
}
DELEGATED = _BY_KIND["agent"].taint
_NETWORK_SHELL = _inferred("shell", private=True, outside=True)
_BOOKKEEPING = _inferred("other")
_UNKNOWN_TOOL = replace(_BY_KIND["other"], unknown=True)

_NAMES = {
    _BY_KIND["shell"]: """bash powershell bashoutput monitor shell local_shell shell_command exec
        exec_command write_stdin container.exec run_shell_command bash_command execute_bash
        run_command run_terminal_cmd run_terminal_command terminal execute_command run_bash
        run_shell shell_exec sh cmd""",
    _BY_KIND["read"]: """read glob grep ls lsp notebookread read_file read_many_files list_dir
        list_directory search_file_content grep_search grep_files view_image fs_read fs_list""",
    _BY_KIND["write"]: """write edit multiedit notebookedit apply_patch write_file edit_file replace
        fs_write fs_edit create_file write_to_file replace_in_file str_replace""",
    _BY_KIND["web"]: """webfetch websearch web_fetch web_search google_web_search http_fetch fetch
        fetch_url browser http_get http_post http_request search_web""",
    _BY_KIND["agent"]: """task agent spawn_agent send_input wait_agent close_agent resume_agent
        delegate_to_agent invoke_agent codebase_investigator followup_task interrupt_agent""",
    _BOOKKEEPING: """todowrite todoread taskcreate taskupdate tasklist taskget taskstop taskoutput
        killshell killbash skill slashcommand toolsearch enterplanmode exitplanmode
        askuserquestion update_plan request_user_input write_todos update_topic save_memory
        activate_skill ask_user think finish mark_task_complete list_agents tool_search""",
}
_BY_NAME = {name: profile for profile, names in _NAMES.items() for name in names.split()}
_EDITORS = frozenset(["str_replace_editor", "str_replace_based_edit_tool"])

# Compiled when first used, since most commands of retold read no shell call.
_compiled = cache(re.compile)

_WORD = r"[^\s;&|()`{]"
_VALUE = rf"""(?>"[^"]{{0,200}}"|'[^']{{0,200}}'|{_WORD}{{0,200}})"""
_PATH = r"\\?(?:[\w.~$-]{0,200}+/){0,30}+"
_SHELLS = r"(?:ba|da|z|k|fi)?sh|pwsh|powershell"
_PREFIX = rf"if|elif|while|until|do|then|else|!|(?:\w{{1,100}}=|\d?[<>]{{1,2}} ?){_VALUE}"
# These run the command in their arguments. It follows their options, and may be in quotes.
_WRAPPERS = (
    rf"{_SHELLS}|eval|exec(?:dir)?|command(?! -[vV])|sudo|doas|env|time|timeout|xargs|parallel"
    r"|watch|nohup|setsid|(?:io)?nice|stdbuf|strace|busybox|proxychains4?|torsocks|npx|uvx"
    r"|cmd(?= /)|(?:uv|poetry|pipx|conda) run|python[\d.]{0,5} -m"
)
# A word in lower case is taken for the wrapped program, unless an option awaits it.
_OPTION = (
    rf"{_PREFIX}|{_WRAPPERS}|pipefail"
    rf"|(?:(?<= -[aegnosuC] )|(?<= --user )|(?![a-z])){_WORD}{{0,200}}+(?:\{{\}})?"
)
# These name a place or a user first, so any of their words may begin the command.
_LAUNCHERS = r"(?:docker|podman)(?:[ -]compose)? (?:exec|run)|su|runuser|chroot|flock|tmux|screen"
_GAP = r"""[ \t]{1,40}+(?:\\?["'])?+"""
_PROGRAMS = (
    r"curl|wget|aria2c|nc|ncat|netcat|socat|ssh|sshpass|scp|sftp|rsync|rclone|[lt]?ftp|telnet|https?"
    r"|dig|nslookup|ping|sendmail|mailx?|mutt|gh|glab|aws|s3cmd|gcloud|gsutil|az|kubectl"
    r"|(?i:invoke-(?:webrequest|restmethod))|iwr|irm"
    r"|(?:python[\d.]{0,5}|node|ruby|perl) -[ce](?= [\s\S]{0,500}?https?://)"
)
_SUBCOMMANDS = (
    r"""git(?: +(?:-[Cc] |--git-dir |--work-tree |-)(?:"[^"]{0,200}"|'[^']{0,200}'|\S){1,200}+)"""
    r"{0,8} +(?:lfs |subtree )?"
    r"(?:push|pull|fetch|clone|ls-remote|send-email|(?:remote|submodule) update)"
    r"|(?:p?npm|yarn|cargo|uv|poetry) publish|(?:docker|podman)(?: image| compose)? push"
    r"|twine upload|openssl s_client"
)
_ONLY_ASKS = r" (?:--version|--help|-V) ?(?:2?> ?/dev/null ?|2>&1 ?){0,2}(?:[;&|)\n]|$)"
# A program at the start of a command, not a word in its arguments. Each search from one start is
# bounded or ends at the next, so the whole is linear.
_NETWORK = (
    r"""[;&|()`{\n"'](?:(?<!["'])|(?<=sh -c .)|(?<=sh -lc .)|(?<=cmd:.)|(?<=cmd: .)"""
    r"""|(?<=cmd":.)|(?<=cmd": .))[ \t]*+(?=[<>]|[\w\\/.~$!-]++(?:[\s=<>]|$))"""
    rf"(?>(?:{_PREFIX}) +){{0,12}}+"
    rf"(?:{_PATH}(?:{_WRAPPERS}){_GAP}(?>(?:{_OPTION}){_GAP}){{0,20}}?)?"
    rf"(?:(?:{_LAUNCHERS}){_GAP}(?:{_WORD}{{1,200}}+{_GAP}){{0,20}}?)?{_PATH}"
    rf"(?:(?:{_PROGRAMS})(?:\.exe)?(?=\s(?![=}}])|$)|(?:{_SUBCOMMANDS})(?![\w-]))(?!{_ONLY_ASKS})"
)
_STARTS_SHELL = rf"[;&|\n] ?(?:sudo (?:-\w )?)?{_PATH}(?:{_SHELLS})(?![\w.-])"


_STARTS = r"""\(\s*\[?\s*f?\\?["'`](?:curl|wget|nc|ssh|scp|rsync|gh|aws|git["', ]{1,4}push)\b"""
# For each language, the names of its interpreters and the ways in which its code goes online.
_SCRIPTS = [
    (rf"(?<![\w.-])(?:{names})(?![\w-])", f"{ways}|{_STARTS}")
    for names, ways in {
        r"i?python[\d.]*|pypy3?|uv run": (
            r"\b(?:import|from|__import__\()[\w ,.'\"]{0,80}?\b(?:requests|httpx2?|aiohttp"
            r"|urllib[23]|pycurl|http\.client|socket|smtplib|ftplib|paramiko|boto3|websockets?"
            r"|imaplib|poplib|telnetlib|xmlrpc|grpc)\b"
            r"|\bfrom http import [\w ,(]{0,80}?\bclient\b"
            r"|\b(?:urlopen|urlretrieve|build_opener|open_connection|HTTPS?Connection)\("
        ),
        "node|deno|bun|tsx": (
            r"\bfetch\(|\bnew WebSocket\b|(?:require\(|import\(|from )"
            r"""\\?["'](?:node:)?(?:https?2?|net|tls|dgram|axios|undici)\\?["']"""
        ),
        "ruby|perl|php": (
            r"\bNet::|\bnet/(?:http|ftp|smtp)|\bopen-uri|\bLWP\b|\bHTTP::Tiny|\bIO::Socket|\bTCPSocket"
            r"""|\bcurl_init|\bfsockopen|\bfile_get_contents\(\\?["']http"""
        ),
    }.items()
]
_INTERPRETERS = ("python", "pypy", "uv run", "node", "deno", "bun", "tsx", "ruby", "perl", "php")


def profile_of(name: str, arguments: Any) -> Profile:
    """Going by the name, and for an editor by whether it was asked only to show a file."""
    name = name.lower()
    if name in _EDITORS:
        return _BY_KIND["read" if command_of(arguments) == "view" else "write"]
    return _BY_NAME.get(name) or _UNKNOWN_TOOL


def infer(name: str, arguments: Any, kind: Kind | None = None) -> Profile:
    """The profile of a tool that nobody declared. A known `kind` beats the name."""
    profile = profile_of(name, arguments)
    if kind is not None and (kind != profile.kind or profile.unknown):
        profile = _BY_KIND[kind]
    if profile.kind == "shell" and _goes_online(command_of(arguments)):
        return _NETWORK_SHELL
    return profile


def _goes_online(command: str) -> bool:
    line = f"\n{command}".replace("\\\n", " ").replace(" -exec", ";exec")
    # What is printed may be what a shell is then given to run.
    if ("echo " in line or "printf " in line) and _compiled(_STARTS_SHELL).search(line):
        line = line.replace("echo ", "eval ").replace("printf ", "eval ").replace("\\n", "\n")
    if "/dev/tcp/" in line or "/dev/udp/" in line or _compiled(_NETWORK).search(line):
        return True
    # A script that the command itself holds: after `-c`, in a here-document, or through a pipe.
    return any(name in command for name in _INTERPRETERS) and any(
        _compiled(names).search(command) and _compiled(ways).search(command)
        for names, ways in _SCRIPTS
    )


def declared(guess: Profile, can: Capabilities) -> Profile:
    taint = Taint(can.private_data, can.untrusted_input)
    return replace(guess, taint=taint, sends=can.external_send)


def command_of(arguments: Any) -> str:
    """A shell call's command line, however the agent spells it: `command`, `cmd`, an argv."""
    if isinstance(arguments, dict):
        for key in ("command", "cmd", "keystrokes", "chars", "script"):
            if key in arguments:
                words, arguments = arguments.get("args"), arguments[key]
                if isinstance(words, list):
                    arguments = [arguments, *words]
                break
    if isinstance(arguments, str):
        return arguments
    match arguments:
        case [str(), "-c" | "-lc" | "-Command", str(script)]:
            return script
    return "\n".join(strings_in(arguments))


def strings_in(value: Any) -> Iterator[str]:
    """Every string in a JSON value. A list of strings is one, as the words of a command are."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        for item in value.values():
            yield from strings_in(item)
    elif isinstance(value, list):
        if all(isinstance(item, str) for item in value):
            yield " ".join(value)
        else:
            for item in value:
                yield from strings_in(item)
