import threading
import types

import torch
from lightning_pipe.rows.reach import surroundings_of, survey

counts = types.ModuleType("counts")
counts.__file__, counts.seen = __file__, []


class Step:
    def step(self):
        counts.seen.append((torch.zeros(1), threading.get_ident()))


def test_the_users_own_modules_are_watched_but_not_libraries_whose_state_other_threads_change():
    watched = {id(each) for each in survey(surroundings_of([Step])).values()}
    assert watched == {id(globals()), id(vars(counts)), id(counts.seen)}
