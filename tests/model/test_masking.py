"""Secrets are masked in the forms in which people write them, and code stays readable."""

import json
from base64 import b64decode, b64encode
from itertools import pairwise
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import samples

import retold
from retold.export import TARGETS
from retold.model import events as e
from retold.model.blocks import Media, Text, ToolCall, ToolResult
from retold.model.secrets import MASK, Masker, Pieces
from retold.session.fold import fold

VALUE = "".join(["t4Vb", "9LqX", "e2Rw", "7Hn0", "sK5j"])
KEY = "-".join(["sk", "ant", "api03", VALUE])


def session_of(*results, prompt="go"):
    events = [e.header(e.Meta("s")), e.Said("q", [Text(prompt)])]
    for n, result in enumerate(results):
        events.append(e.Responded(f"a{n}", [ToolCall(f"c{n}", "run", {})]))
        events.append(e.Returned(f"r{n}", ToolResult(f"c{n}", result)))
    return fold(events)


@pytest.mark.parametrize(
    "form",
    [
        *("MISTRAL_KEY=§", "export QUEUE_PASS=§ && run", "ORACLE_PWD=§", "SECRET_KEY_STAGING=§"),
        *("CI_TOKEN_3=§", "ENV STRIPE_SECRET §", "spring.datasource.password=§", "apiKey: §"),
        *("const accessToken = '§';", 'secret: Final[str] = "§"', "config['token'] = '§'"),
        *('getenv("DB_PASSWORD", "§")', "env.API_KEY || '§'", 'password=SecretStr("§")'),
        *("- name: API_TOKEN\n    value: §", '{"name": "Api-Key", "value": "§"}', "tls.key: §"),
        *('<entry key="password" value="§"/>', "<apiKey>§</apiKey>", "token: >-\n  §"),
        *("**API key:** `§`", "| password | § |", "my token is §.", "the password for root is §"),
        *("mysqldump -h db -p§ shop", "sshpass -p '§' scp a b", "podman login r.test -u a -p §"),
        *("redis-cli -h cache -a §", "tool --api-key=§ run", "db.test:5432:shop:app:§"),
        *("machine a.test\n  login ada\n  password §", "get(url, auth=('ada', '§'))"),
        *("ALTER ROLE app PASSWORD '§';", "CREATE USER a IDENTIFIED BY '§'", "Uid=a;Pwd=§;Port=1"),
        *("redis://:§@cache:6379", "https://§@git.test/a", "/v1?key=§&alt=sse", "/a?sv=1&sig=§"),
        *("pass: '§'", 'token = """§"""', "Password for ada: §", "echo § | sudo -S ls"),
        *("authorization: §", "Authorization: ApiKey §", '{\\"password\\": \\"§\\"}'),
    ],
)
def test_a_secret_is_masked_and_nothing_beside_it(form):
    masker = Masker()
    assert masker.text(form.replace("§", VALUE)) == form.replace("§", MASK)
    assert masker.count == 1


@pytest.mark.parametrize(
    "form",
    [
        *("os.getenv('SECRET_KEY', '§')", 'os.environ.get("API_TOKEN", "§")', "ENV API_TOKEN §"),
        *("aws configure set aws_secret_access_key §", 'setx API_KEY "§"', "set -gx API_KEY §"),
        *("root:§@tcp(db:3306)/app", "app:§@unix(/run/db)/app", "sqlplus -s scott/§@db"),
        *("jdbc:oracle:thin:scott/§@db:1521", "smtp.login(user, '§')", "vault login -no-print §"),
        *("gh secret set DEPLOY --body §", "gh secret set A -b'§'", "echo -n § | gh secret set A"),
        *("htpasswd -c -b users ada §", "htpasswd -nbB -C 10 ada § >users", "vault login §"),
        *("ssh-keygen -f id -N '§'", "ssh-keygen -p -P § -N ''", "smbclient //h/a -U 'ada%§'"),
        'variable "db_password" {\n  type    = string\n  default = "§"\n}',
    ],
)
@pytest.mark.parametrize("value", [VALUE, VALUE[:14], "winter2031"])
def test_a_short_secret_is_masked_where_a_command_or_a_default_sets_it(form, value):
    assert Masker().text(form.replace("§", value)) == form.replace("§", MASK)


@pytest.mark.parametrize("before", ["", "old-", "old_", "old.", "é"])
def test_a_key_is_masked_inside_a_longer_word(before):
    assert Masker().text(before + KEY) == before + MASK


def test_a_short_key_is_masked_in_a_sentence():
    assert Masker().text(f"my api key is {VALUE[:14]}.") == f"my api key is {MASK}."


@pytest.mark.parametrize("sign", "&;,?(#%!*/\\<'$^|{[=:@")
@pytest.mark.parametrize(
    "form", ["DB_PASSWORD=§ next", "password: §\n", '{"password": "§"}', "--password § -v"]
)
def test_a_password_is_masked_whole_whatever_signs_it_has(form, sign):
    password = f"Wq8{sign}{VALUE[:13]}"
    assert Masker().text(form.replace("§", password)) == form.replace("§", MASK)


@pytest.mark.parametrize("form", ["SMTP_PASSWORD=§", "  POSTGRES_PASSWORD: §", "password='§'"])
def test_a_plain_word_is_masked_where_it_is_a_password_and_nowhere_else(form):
    masked = Masker().value([form.replace("§", "marmalade"), "toast and marmalade"])
    assert masked == [form.replace("§", MASK), "toast and marmalade"]


@pytest.mark.parametrize(
    "code",
    [
        *("password: str", "password: string", "password: Optional[str] = None", "PWD=/srv/app1"),
        *("self.password = password", "password = form.password1", "connect(password=password2)"),
        *("TOKEN=$(cat token.txt)", "password: ${{ secrets.DB1 }}", "API_KEY=your_api_key_here"),
        *("API_KEY=<paste it>", 'ENV_TOKEN = "SERVICE_TOKEN"', '"password": "Enter a password"'),
        *("private_key = ed25519.Ed25519PrivateKey.generate()", "SORT_KEY = 'created_at'"),
        *("PASSWORD_FILE=/run/secrets/db1", 'key="row-12"', "max_tokens: 200000", "pass # later"),
        *("the password is required", '["password", "username"]', "the key is sha256-based"),
        *("mysql -u root -p shop", "docker run -p 8080:80 mysql", "ssh -p 2222 host", "PASS=0"),
        *("postgres://app:${DB_PASS}@db/x", "git@host.test:a/b.git", "tokenizer = 'cl100k_base'"),
        *(f"public_key: {VALUE}", f"commit {'3fa9c1d2' * 5}", "if (a.token === b.token2) {"),
        *("getenv('API_KEY', '')", "getenv('TOKEN_TTL', '3600')", "ENV API_TOKEN $API_TOKEN"),
        *("the api key is base64-encoded", "%s:%s@tcp(%s)/app", "smtp.login(user, password)"),
        *('gh secret set A --body "$A"', "htpasswd -c users ada && ls", "run vault login first"),
        *('ssh-keygen -N "" -C "ada"', "vault login -method=ldap username1=a", "smbclient -U ada"),
        *('variable "password" {}\nvariable "zone" {\n default = "west1"\n}', "on_login(a, 'web')"),
        *("getenv('API_KEY') or 'api-key-not-set'", "patch.setenv('API_KEY', 'test-api-key')"),
    ],
)
def test_code_and_stand_ins_stay(code):
    assert Masker().text(code) == code


@pytest.mark.parametrize(
    "hidden",
    [
        KEY[:4] + "\x1b[2K" + KEY[4:],
        KEY[:4] + "\x1b]0;title\x07" + KEY[4:],
        KEY[:2] + "\x00\u202c" + KEY[2:],
        "\\u003c" + KEY,
        "\\u0073" + KEY[1:],
        KEY[:4] + "\\u001b[0m" + KEY[4:],
        KEY.replace("-", "\\-"),
        KEY.replace("-", "&#45;"),
        f"password\\u003d{VALUE}",
    ],
    ids=ascii,
)
@pytest.mark.parametrize("to", ["html", "markdown"])
def test_a_secret_behind_escapes_cannot_be_read_on_the_page(hidden, to):
    session = session_of(f'{{"out": "a\\n{hidden}"}}', prompt=hidden)
    page, notes = retold.export_session(session, to)
    assert VALUE.encode() not in page and notes == ["2 secrets masked"]


@pytest.mark.parametrize("to", TARGETS)
def test_a_value_found_once_is_masked_before_and_after_and_in_a_url(to):
    password = f"{VALUE[:6]}&{VALUE[6:12]}"
    session = session_of(f"PASSWORD={password}", f"/in/{quote(password)}", prompt=f"try {password}")
    assert VALUE[:6].encode() not in retold.export_session(session, to, redact=True).data


def test_a_value_is_masked_though_the_part_that_names_it_is_left_out():
    session = session_of(f"PASSWORD={VALUE}", prompt=f"try {VALUE}")
    assert VALUE.encode() not in retold.export_session(session, "html", tool_output=False).data


def test_many_values_are_each_masked_again():
    values = [f"{VALUE}{n:05}x" for n in range(5000)]
    masked = Masker().value([" ".join(values), [f"TOKEN={value}" for value in values]])
    assert masked[0] == " ".join([MASK] * 5000)


def test_json_is_judged_by_its_names():
    given = {
        "password": 20481024,
        "api_key": [VALUE + "a"],
        "headers": [{"name": "X-Token", "value": VALUE + "b"}],
        "argv": ["--password", "marmalade"],
        "schema": {"password": {"type": "string"}, "required": ["password"]},
        "key": "Enter",
    }
    assert Masker().value(given) == given | {
        "password": MASK,
        "api_key": [MASK],
        "headers": [{"name": "X-Token", "value": MASK}],
        "argv": ["--password", MASK],
    }
    assert json.loads(Masker().text('{"password": 20481024}')) == {"password": MASK}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("media_type", ["text/plain", "application/octet-stream"])
def test_a_text_attachment_is_masked_inside(media_type, encoding):
    data = b64encode(f"café\n{KEY}\n".encode(encoding)).decode()
    session = fold([e.header(e.Meta("s")), e.Said("q", [Media(media_type, data)])])
    document = json.loads(retold.export_session(session, "session", redact=True).data)
    (block,) = document["history"][0]["content"]
    assert b64decode(block["data"]).decode(encoding) == f"café\n{MASK}\n"
    sample = json.loads(retold.export_session(session, "sample").data)
    assert sample["attachments"][0]["source"]["data"] == block["data"]


def test_a_picture_is_left_as_it_is():
    picture = Media("image/png", b64encode(b"\x89PNG\r\n\x1a\n\x00\x00" + bytes(99)).decode())
    assert Masker([r"A+"]).value(picture) is picture


@given(st.lists(st.integers(0, 50), max_size=6))
def test_a_text_is_masked_alike_however_it_is_cut(cuts):
    text = f"use {KEY} today"
    edges = [0, *sorted(cuts), len(text)]
    pieces = Masker().value(Pieces(text[a:b] for a, b in pairwise(edges)))
    assert ("".join(pieces), len(pieces)) == (f"use {MASK} today", len(cuts) + 1)


def test_a_key_that_spans_two_blocks_of_an_answer_is_masked():
    session = fold([e.header(e.Meta("s")), e.Responded("a", [Text(KEY[:9]), Text(KEY[9:])])])
    assert VALUE.encode() not in retold.export_session(session, "markdown").data


def test_a_key_used_as_an_id_still_joins_its_call_and_result():
    call, result = ToolCall(KEY, "run", {}), ToolResult(KEY, "done")
    session = fold([e.header(e.Meta("s")), e.Responded("a", [call]), e.Returned("r", result)])
    data = retold.export_session(session, "atif", redact=True).data
    (step,) = json.loads(data)["steps"]
    assert VALUE.encode() not in data and step["observation"]["results"][0]["content"] == "done"


@pytest.mark.parametrize("path", samples("logs/*/**/*.jsonl"))
def test_nothing_in_the_ordinary_logs_is_taken_for_a_secret(path):
    masker = Masker()
    masker.value(path.read_text("utf-8", "replace").splitlines())
    assert masker.secrets == set()
