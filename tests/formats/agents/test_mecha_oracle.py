"""`retold.read` against a second, plain reader of mecha's files, on random ones."""

import os

import pytest
from mecha import Mecha

import retold
from retold import scorers as s


def flags(taint):
    return taint and (taint.private, taint.untrusted)


def shape(block):
    if isinstance(block, dict):
        return block.get("text") or block.get("id") or block["content"]
    return getattr(block, "id", None) or block.text


@pytest.mark.parametrize("batch", range(int(os.environ.get("ORACLE_BATCHES", 2))))
def test_random_files_read_as_mecha_reads_them(tmp_path, batch):
    for seed in range(batch * 100, batch * 100 + 100):
        mecha, path = Mecha(seed), tmp_path / f"{seed}.jsonl"
        path.write_text(mecha.text(), "utf-8")
        session = retold.read(path)

        assert [(m.role, [*map(shape, m.content)]) for m in session.convo.messages] == [
            (m["role"], [*map(shape, m["content"])]) for m in mecha.messages
        ]
        assert session.meta.title == ("web: new" if mecha.rename == "web: new" else "web: old")
        assert session.config_positions == mecha.positions
        assert flags(session.convo.taint) == mecha.taint
        for index in range(len(mecha.messages) + 2):
            covering = [str(n) for n, at in enumerate(mecha.positions) if at <= index]
            config = session.config_covering(index)
            assert ([config.model] if config else []) == covering[-1:]
            taints = (taint for count, taint in mecha.checkpoints if count > index)
            assert flags(session.taint_timeline.covering(index)) == next(taints, None)

        assert (session.episode is None) == (not mecha.outcomes)
        if episode := session.episode:
            output = sum(outcome["usage"]["output_tokens"] for outcome in mecha.outcomes)
            assert episode.usage.output_tokens == session.spend().output_tokens == output
            assert episode.cost_usd == (sum(o["cost_usd"] or 0 for o in mecha.outcomes) or None)
            assert (episode.stop_cause or "") in ("loop", "")
            assert bool(episode.stop_cause) == (mecha.outcomes[-1]["stop_cause"] == "loop")

        scores = retold.grade(session.transcript(), map(s.tool_not_called, mecha.tools))
        assert not any(score.passed or score.na for score in scores)
