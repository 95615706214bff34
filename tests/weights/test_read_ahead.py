"""Questions that a hook asked before go out together, and no answer outlasts its moment."""

from lightning_pipe.weights.store.read_ahead import ReadAhead


def read(ahead, moment, keys):
    found = []
    for key in keys:
        found.append(ahead.answer(moment, key))
        ahead.note(key, len(key), key)
    return found


def test_a_series_is_asked_once_of_each_rank_and_anew_in_each_moment():
    asked = []

    def ask_all(rank, questions):
        asked.append((rank, questions))
        return [f"{each} {len(asked)}" for each in questions]

    ahead = ReadAhead(ask_all)
    assert read(ahead, 0, ["a", "bb", "c"]) == [None] * 3
    assert read(ahead, 1, ["a", "bb", "c", "d"]) == ["a 1", "bb 2", "c 1", None]
    assert asked == [(1, ["a", "c"]), (2, ["bb"])]
    assert read(ahead, 2, ["a"]) == ["a 3"]
    assert read(ahead, 3, ["c", "d"]) == [None, None]
