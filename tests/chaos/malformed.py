"""Messages that no worker can run as they are. Each carries a mark, by which its end is found."""

import json

from celery_gpu.core.lanes import queue_name


def send_malformed(rig, lane, model, prefix):
    """One of each kind, straight into the queue. Returns their marks."""
    queue, marks = queue_name(lane, model), []
    with rig.app.connection_for_write(transport_options={"confirm_publish": True}) as connection:
        producer = connection.Producer()
        for name, (headers, body, options) in _kinds(on_redis=rig.broker is rig.cluster.redis).items():
            marks.append(mark := f"{prefix}-{name}")
            if headers is None:
                with rig.broker.client() as client:
                    client.lpush(queue, body.replace(b"MARK", mark.encode()))
                continue
            usual = {"lang": "py", "task": "blank", "id": mark, "argsrepr": mark, "retries": 0}
            producer.publish(
                body if isinstance(body, bytes) else json.dumps(body).encode(),
                routing_key=queue,
                headers=usual | headers,
                **{"content_type": "application/json", "content_encoding": "utf-8"} | options,
            )
    return marks


def _kinds(*, on_redis):
    """The headers, body and properties of each. With no headers, the body is Redis's whole list item."""
    call = [[], {}, {}]
    kinds = {
        "cut-short": ({}, b'[["a", ', {}),
        "not-utf8": ({}, b"\xff\xfe", {}),
        "wrong-shape": ({}, [1, 2], {}),
        "too-deep": ({}, b"[" * 100_000, {}),
        "unknown-type": ({}, call, {"content_type": "application/x-unknown"}),
        "not-compressed": ({"compression": "application/x-gzip"}, call, {}),
        "args-a-number": ({}, [7, {}, {}], {}),
        "broken-chain": ({}, [7, {}, {"chain": [{"task": "blank", "options": None}]}], {}),
        "id-a-list": ({"id": ["a"]}, call, {}),
        "task-a-number": ({"task": 7}, call, {}),
        "eta-not-a-date": ({"eta": "soon"}, call, {}),
        "limit-not-a-time": ({"timelimit": ["soon", {}]}, call, {}),
    }
    if on_redis:  # AMQP can't carry these
        kinds |= {
            "id-a-surrogate": ({"id": "file-\udcff"}, call, {}),
            "not-json": (None, b"\xff MARK", {}),
            "no-envelope": (None, b'["MARK"]', {}),
        }
    return kinds
