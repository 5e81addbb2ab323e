"""What a tool can do, and the taint that reading its results leaves.

A log that declares its tools is believed. For the others, a table of names lets one policy cover
every agent. A name that is not in it has unknown capabilities, never harmless ones. A flag is
true, false or unknown (None), and only grows.
"""

import re
from collections.abc import Iterator
from typing import Any, Literal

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

_WORD = r"[^\s;&|(`{]"
_WRAPPERS = (
    "sudo|env|time|timeout|xargs|nohup|nice|exec|command(?! -v)|if|while|until|do|then|else|!"
)
_PROGRAMS = (
    r"curl|wget|aria2c|nc|ncat|netcat|socat|ssh|scp|sftp|rsync|rclone|ftp|telnet|https?|dig"
    r"|nslookup|sendmail|mail|gh|aws|gcloud|gsutil|az|(?i:invoke-(?:webrequest|restmethod))|iwr"
    r"|git(?: -[Cc] \S{1,200}){0,3} +(?:push|pull|fetch|clone)"
    r"|(?:npm|cargo|uv) publish|docker push|twine upload"
    r"|(?:python3?|node|ruby|perl) -[ce](?= [\s\S]{0,500}?https?://)"
)
# A program at the start of a command, not a word in its arguments. Each search from one start is
# bounded or ends at the next, so the whole is linear.
_NETWORK = re.compile(
    r"""[;&|(`{\n"'](?:(?<!["'])|(?<=sh -c .)|(?<=sh -lc .)|(?<=cmd:.)|(?<=cmd: .))[ \t]*+"""
    rf"(?>(?:(?:{_WRAPPERS})(?: -u \w+| [-\d]{_WORD}{{0,40}}(?:\{{\}})?){{0,6}}"
    rf"""|\w+=(?:"[^"]{{0,200}}"|'[^']{{0,200}}'|{_WORD}{{0,200}})) +){{0,12}}"""
    rf"\\?(?:[\w./-]*/)?(?:{_PROGRAMS})(?:\.exe)?(?:\s(?![=}}])|$)"
)


_STARTS = r"""\(\s*\[?\s*f?\\?["'`](?:curl|wget|nc|ssh|scp|rsync)\b"""
# For each language, the names of its interpreters and the ways in which its code goes online.
_SCRIPTS = [
    (re.compile(rf"(?<![\w.-])(?:{names})(?![\w-])"), re.compile(f"{ways}|{_STARTS}"))
    for names, ways in {
        r"i?python[\d.]*|pypy3?|uv run": (
            r"\b(?:import|from|__import__\()[\w ,.'\"]{0,80}?\b(?:requests|httpx2?|aiohttp"
            r"|urllib[23]|pycurl|http\.client|socket|smtplib|ftplib|paramiko|boto3|websockets?)\b"
            r"|\burl(?:open|retrieve)\("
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


def is_known(name: str) -> bool:
    return name.lower() in _BY_NAME or name.lower() in _EDITORS


def profile_of(name: str, arguments: Any) -> Profile:
    """Going by the name, and for an editor by whether it was asked only to show a file."""
    name = name.lower()
    if name in _EDITORS:
        return _BY_KIND["read" if command_of(arguments) == "view" else "write"]
    return _BY_NAME.get(name) or _BY_KIND["other"]


def infer(name: str, arguments: Any, kind: Kind | None = None) -> Profile:
    """The profile of a tool that nobody declared. A known `kind` beats the name."""
    profile = profile_of(name, arguments)
    if kind is not None and kind != profile.kind:
        profile = _BY_KIND[kind]
    if profile.kind == "shell" and _goes_online(command_of(arguments)):
        return _NETWORK_SHELL
    return profile


def _goes_online(command: str) -> bool:
    if "/dev/tcp/" in command or "/dev/udp/" in command or _NETWORK.search(f"\n{command}"):
        return True
    # A script that the command itself holds: after `-c`, in a here-document, or through a pipe.
    return any(name in command for name in _INTERPRETERS) and any(
        interpreter.search(command) and ways.search(command) for interpreter, ways in _SCRIPTS
    )


def declared(kind: Kind, can: Capabilities) -> Profile:
    return Profile(kind, Taint(can.private_data, can.untrusted_input), can.external_send)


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
