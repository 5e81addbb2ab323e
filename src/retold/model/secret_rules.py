"""Where the secrets in a text are: by a key's own shape, by its place, or by name and value.

Every search is linear. A pattern is tried only where a plain search has found its hint, and
whatever can fail after a long scan is bounded.
"""

import re
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import Literal

MASK = "[REDACTED]"

Extent = tuple[int, int]
"""The start and end of a piece of text."""

# Compiling them all would slow every command's start, and most texts need none.
_compiled = cache(re.compile)


def secrets_in(text: str) -> Iterator[Extent]:
    """In no order. They may overlap."""
    # One byte for each character, so that a place in one is the same place in the other.
    data = text.encode("ascii", "replace").lower()
    words = data.translate(_IN_WORD)
    end = 0
    while (start := words.find(_LONG_WORD, end)) >= 0:
        end = words.find(b" ", start) % (len(words) + 1)
        if _PREFIX.match(text, start, end) or _compiled(_LATER_PREFIX).search(text, start, end):
            yield from (key.span() for key in _compiled(_KEY).finditer(text, start, end))
    lower = data.decode()
    for needed, places in _PLACES.items():
        if needed in lower:
            for hint, pattern in places:
                if hint in lower:
                    yield from _placed(text, lower, hint, pattern)
    for stem in _STEMS:
        if stem in lower:
            yield from _named(text, lower, stem)


# Keys, which say what they are. Each is one word of 15 characters or more.

_KEYS = {
    "sk-": r"(?:ant|proj|or|svcacct|admin)-[\w-]{16,}|(?=[\w-]{0,60}[A-Z0-9]|\w{20})[\w-]{20,}",
    "sk_live_ sk_test_ rk_live_ rk_test_ whsec_": r"[A-Za-z0-9]{16,}",
    "ghp_ gho_ ghu_ ghs_ ghr_": r"[A-Za-z0-9]{20,}",
    "hf_ npm_ gsk_ xai- csk- pplx- r8_ dop_v1_ doo_v1_ shpat_ shpss_ AGE-SECRET-KEY- sk_ sbp_ "
    "lin_api_ ntn_ dapi": r"[A-Za-z0-9]{30,}",
    "github_pat_ glpat- glrt- gldt- pypi-AgE GOCSPX- hvs. dckr_pat_ sb_secret_ lsv2_pt_ lsv2_sk_ "
    "nvapi- tvly- pcsk_ glsa_ figd_ PMAK- tskey- dp.pt. dp.st.": r"[\w-]{20,}",
    "AIza": r"[\w-]{30,}",
    "AQ.": r"(?=[\w-]{0,60}\d|[\w-]{40})[\w-]{30,}",
    "ya29.": r"[\w.-]{20,}",
    "AKIA ASIA": r"[A-Z0-9]{16}(?![A-Za-z0-9])",
    "xox": r"[a-z]-[A-Za-z0-9-]{10,}",
    "xapp-": r"[A-Za-z0-9-]{10,}",
    "SG.": r"[\w-]{16,}\.[\w-]{16,}",
    "eyJ": r"(?<![\w-]...)[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]{8,}",
}


def _any_of(words: str) -> str:
    return f"(?:{'|'.join(map(re.escape, words.split()))})"


_KEY = "(?<![A-Za-z0-9])(?:{})".format(
    "|".join(f"{_any_of(prefixes)}(?:{body})" for prefixes, body in _KEYS.items())
)
_PREFIX = re.compile(_any_of(" ".join(_KEYS)))
_LATER_PREFIX = f"[-_.]{_PREFIX.pattern}"
"""A search for a sign is quicker than one for the first letter of any prefix."""
_IN_WORD = bytes(b" w"[chr(byte).isalnum() or chr(byte) in "_-."] for byte in range(256))
_LONG_WORD = b"w" * 15


def is_key(word: str) -> bool:
    return bool(_PREFIX.match(word) and _compiled(_KEY).match(word))


# Places that hold a secret whatever it looks like.

_ARGUMENT = r"""(?:\\?"([^"\n]{3,200}?)\\?"|'([^'\n]{3,200})'|([^\s"'`\\-][^\s"'`\\]{2,}))"""
_LINE = r"(?:[^\n|;&]|(?<=\\)\n){0,200}?"
_SCHEME = "(?:basic|bearer|token|bot|api-?key)"
_COOKIES = r"""[\w.-]{1,100}=[^\n"'`\\]{8,}"""
_DSN = r""":(?!//)([^\s"']{3,200}?)@(?:tcp|unix)\("""
_FLAGS = r"(?: [-\d]\w{0,9})"
_PLACES: dict[str, list[tuple[str, str]]] = {
    "-----": [
        (
            "-----",
            r"(-----BEGIN [A-Z ]{0,30}PRIVATE KEY[A-Z ]{0,30}-----"
            r"(?=[\s\S]{0,200}?[A-Za-z0-9+/]{16})"
            r'(?:[\s\S]{0,10000}?-----END [A-Z ]{0,60}-----|(?:[^"\\]|\\[^"])*+))',
        )
    ],
    "hooks": [("hooks", r"hooks(?:\.slack\.com/services|(?<=/api/webhooks))/([\w/-]{20,})")],
    "auth": [
        ("auth", rf"(?i:authorization(?! [a-z])\W{{1,6}}{_SCHEME}) +([\w.~+/:|-]{{8,}}=*)"),
        ("auth", r"""(?i:auth)(?: ?= ?)?\(["'][^"'\n]{0,100}["'], ?["']([^"'\n]{3,200})["']\)"""),
    ],
    "bearer ": [("bearer ", r"(?i:bearer) +((?=[\w.~+/-]{0,100}\d)[\w.~+/-]{16,}=*)")],
    "cookie": [("cookie", rf"""(?i:cookie)(?:: |["']: ?["']| ["'])({_COOKIES})""")],
    "@": [
        # A port and a path, as in `host:8080/a@b`, are no password.
        (
            "://",
            r"""://[^\s/:@"'\[]{0,100}:(?!\d{1,5}[/?#,])([^\s"']{3,200}?)@(?![^\s/"']{0,200}@)""",
        ),
        ("://", r"://(?=[\w-]{0,40}\d)([\w-]{16,200})(?::[\w-]{0,20})?@"),
        ("jdbc:oracle:", r"""jdbc:oracle:\w{1,10}:[\w$#]{1,100}/([^\s"'@]{3,200})@"""),
        ("sqlplus ", rf"""sqlplus{_FLAGS}{{0,6}} [\w$#]{{1,100}}/([^\s"'@]{{3,200}})@"""),
    ],
    "@tcp(": [(":", _DSN)],
    "@unix(": [(":", _DSN)],
    "?": [("sig", r"(?i:(?:(?<=[?&;])|(?<=amz-)|(?<=goog-))sig(?:nature)?)=([\w%+/=-]{16,})")],
    " -": [
        ("curl ", rf"""curl {_LINE}(?<= )(?:-u ?|--user[ =])(?:\\?["'])?[\w.@-]*:{_ARGUMENT}"""),
        ("echo ", rf"echo (?:-n )?{_ARGUMENT} \| (?:sudo -S|gh secret|{_LINE}--password-stdin)"),
        ("gh secret set ", rf"gh secret set {_LINE}(?<= )(?:-b ?|--body[ =]){_ARGUMENT}"),
        (
            "htpasswd ",
            # With -n there is no file before the user's name.
            rf"htpasswd(?={_FLAGS}{{1,6}}?b)(?>(?={_FLAGS}{{1,6}}?n){_FLAGS}{{1,6}}"
            rf"|{_FLAGS}{{1,6}} \S{{1,200}}) \S{{1,100}} {_ARGUMENT}",
        ),
        ("smbclient ", rf"smbclient {_LINE}(?<= )(?:-U ?|--user[ =])[^\s%]{{1,100}}%{_ARGUMENT}"),
        ("ssh-keygen ", rf"ssh-keygen {_LINE}(?<= )-N ?{_ARGUMENT}"),
        ("ssh-keygen ", rf"ssh-keygen {_LINE}(?<= )-P ?{_ARGUMENT}"),
        ("ldap", rf"ldap[a-z]{{1,10}} {_LINE}(?<= )-w {_ARGUMENT}"),
        ("redis-cli ", rf"redis-cli {_LINE}(?<= )-a {_ARGUMENT}"),
    ],
    " -p": [
        ("mysql", rf"mysql[a-z]{{0,20}} {_LINE}(?<= )-p{_ARGUMENT}"),
        ("mariadb", rf"mariadb[a-z-]{{0,20}} {_LINE}(?<= )-p{_ARGUMENT}"),
        ("mongo", rf"mongo(?:sh|dump|restore|export|import)? {_LINE}(?<= )-p (?!\d+:){_ARGUMENT}"),
        ("sqlcmd ", rf"sqlcmd {_LINE}(?<= )-P ?{_ARGUMENT}"),
        ("sshpass", rf"sshpass -p ?{_ARGUMENT}"),
        ("login ", rf"login (?=\S{{0,100}} ?-){_LINE}(?<= )-p[ =]{_ARGUMENT}"),
    ],
    "login": [
        ("login ", r"(?<!\S)login \S{1,100}\s{1,20}password (\S{6,})(?![^\r\n])"),
        ("login(", r"""\b[Ll]ogin\([^,\n]{1,100}, ?\\?["']([^"'\n]{3,200}?)\\?["']\)"""),
        (
            "vault login ",
            r"""vault login (?:-\S{1,100} ){0,6}["']?(?=[\w.-]{0,100}\d)([\w.-]{8,}+)(?!=)""",
        ),
    ],
    "'": [("identified ", r"(?i:identified (?:with \w{1,40} )?by) '([^'\n]{3,200})'")],
    ":5432:": [(":5432:", r":5432:[\w*-]{1,64}:[\w*.-]{1,64}:(\S{3,})")],
}
"""Each is a hint and the pattern that begins there, listed under what the text must hold."""


def _placed(text: str, lower: str, hint: str, pattern: str) -> Iterator[Extent]:
    match_at, end = _compiled(pattern).match, 0
    while (start := lower.find(hint, end)) >= 0:
        end = start + 1
        if (match := match_at(text, start)) and match.lastindex:
            end = match.end()
            if not _is_stand_in(match[match.lastindex]):
                yield match.span(match.lastindex)


# Values that are given a name. The surer the name, the less odd its value need be.

_STEMS = ("key", "token", "secret", "pass", "pw", "auth", "credential")
Named = Literal["password", "secret", "likely", "maybe"]
"""A `likely` name, such as `pass`, needs an odd value, and a `maybe` one needs a random value."""

_STAGE = r"(?:_(?:\d+|prod|production|staging|stage|dev|test|live|old|new|base|value|data))*"
_PASSWORD = rf"(?:pass_?w(?:or)?d|pass_?phrase|(?:_|db|pg|store|key|require)(?:pass|pwd?)){_STAGE}$"
_SECRET = (
    r"(?:secret|\w_?token|(?:api|access|account|private|secret|master|signing|encryption|license"
    rf"|subscription|client|auth|app)_?key){_STAGE}$"
)
_MAYBE = r"(?:key|token|secret|password|credential)s?(?:_|$)|(?:^|_)(?:pw|auth|authorization)$"
_NOT_SECRET = (
    r"(?:^|_)(?:public|pub|publishable|cache|idempotency|primary|foreign|partition|sort|row|object"
    r"|s3|page|next|continuation|ssh_host)_?(?:key|token)"
    r"|_(?:ids?|names?|files?|path|dir|url|uri|arn|type|ref|fingerprint|sha\d*|env|var|field)$"
)

_SPACE = r"(?:[ \t]{0,40})"
_LINKS = {
    "pair": r"""\\?["']?,?\s{1,40}(?:\\?["'])?[Vv]alue(?:\\?["'])? ?[:=] ?"""
    r"""|" \{[^{}]{0,300}?\sdefault {1,20}= (?=")""",
    "assigned": rf"""(?:\\?["'`]\]?|\*\*)?{_SPACE}"""
    rf"""(?:: ?[\w\[\]|&. ]{{1,30}} = |=>|:=|=(?!=)|:(?!:))"""
    rf"(?:\*\* )?{_SPACE}",
    "element": r">(?=[^<>\n]{1,200}</)",
    "beside": r"""\\?["'`]\)?(?:, ?| (?:\|\||\?\?|or) )(?=\\?["'])| (?:===?|\|\||\?\?) (?=["'])"""
    r"|(?:`|\*\*)? {0,40}\| {1,40}|:(?: [|>]-?)?\r?\n[ \t]{0,40}|\((?=[\"'])"
    r"|(?:`|\*\*)?(?: (?:for|of|to)(?: [^\s:]{1,40}){1,3}?)?"
    r"(?: (?:is|was|to)(?: now)?:?|'s|:) | --body |[ \t]{1,40}",
}
_SETTER = (
    r"""(?:(?i:getenv|\benv|environ\.get|environ\.setdefault|env\.fetch)\(\\?["']|\bENV """
    r"|\bset(?:x|env) |\bset(?: --?\w{1,9}){1,3} |\bconfig(?:ure)? set )\Z"
)
"""What stands before a name whose value follows with no sign between them."""
_BARE = (
    r"""(?:[^\s"'`\\<,;&]++|["'`](?=[A-Za-z0-9])|\\(?![nr"'\\]|t\W|u[0-9a-f]{{4}})|<(?!/)|{stop})"""
)
# In a query, a connection string or an object, a separator and a name begin the next value.
_IN_LIST = _BARE.format(stop=r"[,;&](?!(?:amp;)?[A-Za-z_][\w. -]{0,30}[=:])")
_IN_SHELL = _BARE.format(stop=r"[,&]|;(?![A-Za-z_]\w{0,30}=)")
_QUOTED = (
    r"(?P<wrapper>[\w.]{1,40}\()?[bfr]?(?P<quote>\"{3}|'{3}|\\?[\"'`])"
    r"(?P<value>(?:(?!(?P=quote))(?:[^\\\n]|\\.)){1,4000}+)(?P=quote)"
)
_JUDGED = 200
"""This much of a value without quotes tells whether it is a secret."""
_NAME = r"[\w-]+"


def _reach(pattern: str, text: str, start: int, limit: int) -> int:
    match = _compiled(pattern).match(text, start, start + limit)
    return match.end() if match else start


def _named(text: str, lower: str, stem: str) -> Iterator[Extent]:
    end = 0
    while (at := lower.find(stem, end)) >= 0:
        start = at - _reach(_NAME, text[max(0, at - 40) : at][::-1], 0, 40)
        end = _reach(_NAME, text, at, 40)
        name = text[start:end]
        if lower.endswith(("api ", "access ", "secret "), 0, start) and name.lower() == "key":
            name = "api_key"
        if (named := _named_as(name)) and (found := _value(text, end, name, named)):
            yield found
            end = found[1]


@lru_cache(4096)
def _named_as(name: str) -> Named | None:
    words = _compiled(r"(?<=[a-z])(?=[A-Z\d])|(?<=[A-Z])(?=\d)|\W+").sub("_", name)
    words = words.lower().strip("_")
    if _compiled(_NOT_SECRET).search(words):
        return None
    if _compiled(_PASSWORD).search(words) or name in ("Pwd", "PASS"):
        return "password"
    if _compiled(_SECRET).search(words) or name.endswith(("_KEY", "TOKEN")):
        return "secret"
    if words in ("pass", "pwd", "credential", "credentials", "secret_string"):
        return "likely"
    return "maybe" if _compiled(_MAYBE).search(words) else None


def _value(text: str, at: int, name: str, named: Named) -> Extent | None:
    for how, pattern in _LINKS.items():
        if not (link := _compiled(pattern).match(text, at)):
            continue
        quoted = _compiled(_QUOTED).match(text, link.end())
        stated = how != "beside" or _is_set(text, at - len(name), name, link[0], bool(quoted))
        if quoted:
            value, sure = quoted["value"], stated and not quoted["wrapper"]
            if is_secret(name, value) if sure else _is_secret_beside(named, value):
                return quoted.span("value")
            continue
        # A text may have been cut off before the closing quote.
        start = _reach("[\"'`]", text, link.end(), 1)
        in_shell = link[0] == "=" and name.isupper()
        bare = f"{_IN_SHELL if in_shell else _IN_LIST}++"
        value = _trimmed(text[start : _reach(bare, text, start, _JUDGED)])
        if how == "element" or (stated and _is_literal(text, link[0], value, start, in_shell)):
            found = is_secret(name, value)
        else:
            found = _is_secret_bare(named, link[0], value, stated)
        if found:
            return start, start + len(_trimmed(text[start : _reach(bare, text, start, len(text))]))
    return None


def _is_set(text: str, start: int, name: str, link: str, quoted: bool) -> bool:
    """Whether what is beside a name is its value, as in a command line, SQL or a default."""
    if link.isspace() and (name.startswith("--") or (name == "PASSWORD" and quoted)):
        return True
    is_next = link.isspace() or (quoted and "," in link)
    return is_next and _compiled(_SETTER).search(text, max(0, start - 30), start) is not None


def _trimmed(value: str) -> str:
    """Without the punctuation of the sentence or the code around it."""
    return value.removesuffix("**").rstrip(".,;:)]}>") if not value.startswith(MASK) else MASK


_CODE = (
    r"[(\[{]|[!&*.]{0,3}[A-Za-z_$][A-Za-z_$]*+\d{0,3}[A-Za-z_]*+"
    r"(?:(?:\??\.|::|->)[A-Za-z_]|[(\[<](?!\d[A-Za-z]))"
)


def _is_literal(text: str, link: str, value: str, start: int, in_shell: bool) -> bool:
    """Whether a value with no quotes stands where a file of settings has one, and is no code."""
    if _compiled(_CODE).match(value):
        return False
    if in_shell:
        return True
    after = text[start + len(value) : start + len(value) + 1]
    ends_line = after in ("", "\n", "\r")
    is_word = value.isalpha() and value.islower() and not any(stem in value for stem in _STEMS)
    return ends_line and is_word and len(value) >= (16 if " =" in link else 8)


def is_secret(name: str, value: str) -> bool:
    """Whether a value that is surely text, and not code, is a secret under this name."""
    named = _named_as(name[-80:])
    if named is None or len(value) < 4 or _is_stand_in(value):
        return False
    if named in ("likely", "maybe"):
        return _is_secret_beside(named, value)
    if is_odd(value) and (named == "password" or not _is_address(value)):
        return " " not in value or value.count(" ") < 8
    lower = value.lower()
    is_label = any(stem in lower for stem in _STEMS) and bool(
        " " in value or _letters(value) in _letters(name) or _compiled(_CONSTANT).fullmatch(value)
    )
    if named == "password":
        return not is_label
    # Many a `_KEY` is the name of an entry.
    is_entry = name.endswith("_KEY") and not _compiled(_SECRET).search(name.lower())
    return len(value) >= 8 and not (is_label or is_entry or " " in value or _is_address(value))


def _letters(name: str) -> str:
    return "".join(filter(str.isalpha, name.lower()))


def _is_secret_beside(named: Named, value: str) -> bool:
    if _is_stand_in(value) or " " in value:
        return False
    looks = is_odd if named in ("password", "likely") else is_random
    return (looks(value) or (named == "secret" and _is_mixed(value))) and not _is_address(value)


@lru_cache(1024)
def _is_secret_bare(named: Named, link: str, value: str, stated: bool) -> bool:
    # Names with digits in them, such as `rfc3161.Token`, are known by the spaces of code.
    is_name = (
        " =" in link and named != "password" and _compiled(r"[\w.]*(?:Key|Token)").match(value)
    )
    if is_name or _compiled(rf"{_CODE}|[a-z]+(?:&&|\|\||\)|,[a-z]+\.)").match(value):
        return named != "maybe" and stated and _is_mixed(value) and not _is_stand_in(value)
    if stated and named != "maybe" and not _is_stand_in(value):
        has_digit = _compiled(r"\d").search(value) is not None
        if named == "password":
            is_other = _compiled(r"(?i)[a-z_]*(?:password|passwd|pwd?)_?\d?").fullmatch(value)
            return not is_other and (is_odd(value) or (has_digit and len(value) >= 6))
        return is_odd(value) and not _is_address(value)
    return _is_secret_beside(named, value)


# What a value looks like.

_STAND_IN = (
    r"\$(?:[({]|[A-Z_][A-Z_\d]*\b|[a-z_][a-z_A-Z]*\d?\b|\d\b)"
    r"|\{[{\w.\[\]'\"()]*(?:\}|$| )|<[\w -]+>?$"
    r"|%(?:\(\w+\))?s$|%\w+%$|#\{|[a-z_-]+\$?\{\w+\}|\[REDACTED|\W*$|.{0,12}(?:\.\.\.|…|\*\*\*)"
    r"|(?i:(?:[a-z]+[-_])?(?:your[-_ a-z]*|x{3,}[-x]*)$|(?:true|false|null|none|undefined|string"
    r"|required|optional|redacted|hidden|empty|unset|missing|invalid|incorrect|boolean|password|pass|pwd|token)$)"
)
_CONSTANT = r"[A-Z]+(?:_[A-Z]+)+"
_PIECES = r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+"


def _is_stand_in(value: str) -> bool:
    """A variable, a template's field, or a word that stands where a secret would."""
    return _compiled(_STAND_IN).match(value) is not None


def _is_address(value: str) -> bool:
    address = r"\w+://|/[a-z_.-]+\d*(?:/[a-z_.-]+\d*)*/?$|(?:~|\.{0,2})/[\w.-]+/[a-z.]{3}|arn:|[\w./-]+\.[a-z]{2,4}(?::\d+)*$"
    return _compiled(address).match(value) is not None


def _is_mixed(value: str) -> bool:
    """Whether a long run of it changes between letters, capitals and digits as no name does."""
    for run in _compiled(r"[A-Za-z0-9]{12,}").findall(value[:400]):
        pieces = _compiled(_PIECES).findall(run)
        numbers = sum(map(str.isdigit, pieces))
        is_named = "Key" in run or "Token" in run
        if len(run) < len(pieces) * (3 if numbers < 2 or is_named else 5):
            return True
    return False


def is_random(value: str) -> bool:
    """Whether it looks made by a machine."""
    if len(value) < 16:
        return False
    uuid = r"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"
    return _is_mixed(_compiled(r"[+/]").sub("", value)) or (
        _compiled(uuid).fullmatch(value) is not None
        or len(_compiled(r"[a-z][A-Z]\d|\d[a-z][A-Z]|[A-Z]\d[a-z]").findall(value[:400])) > 1
    )


def is_odd(value: str) -> bool:
    """Whether it is too odd to be a word or a name, so that it means the same wherever it is."""
    odd = r"[A-Za-z][-_.]?\d|\d[A-Za-z]|[A-Za-z\d][!@#$%^&*+?~]+[A-Za-z\d]|^[a-z]{20,}$"
    return len(value) >= 8 and (_compiled(odd).search(value) is not None or is_random(value))
