"""Results that are stored together are what Celery would have stored."""

import json
from datetime import datetime

import pytest
from celery import Celery, states
from celery.app.task import Context

from celery_gpu.compat.results import collect_results, let_wait


@pytest.mark.parametrize("conf", [{}, {"result_extended": True}, {"timezone": "Asia/Tokyo"}])
def test_a_collected_result_is_what_celery_stores(conf):
    app = Celery(backend="redis://127.0.0.1:1", set_as_current=False, changes=conf)
    backend, stored = app.backend, []
    collect_results(backend, lambda _, __, value: stored.append(json.loads(value)))
    for number, fields in enumerate([{}, {}, {"group": "g", "parent_id": "p"}, {"parent_id": [1]}, {}]):
        let_wait(request := Context(id=str(number), **fields))
        request.children.extend([app.AsyncResult("child")] * (number == 1))
        before = app.now()
        backend.mark_as_done(request.id, [number], request)
        wanted = json.loads(backend.encode(backend._get_result_meta([number], states.SUCCESS, None, request)))
        done, later = (datetime.fromisoformat(each.pop("date_done")) for each in (stored[-1], wanted))
        assert stored[-1] == wanted | {"task_id": request.id}
        assert before <= done <= later and done.utcoffset() == later.utcoffset()
