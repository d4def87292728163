"""The broker: depths, claims, leases, dead letters, and what workers tell each other."""

from typing import Any

from celery import Celery
from celery.utils.imports import symbol_by_name

from ..core.settings import Settings
from ..errors import ConfigurationError
from .base import Admin, Changes, Claim, Consumer, LeaseLost
from .dead_letter import DeadLetter
lazy from .amqp.sender import Sender
lazy from .redis.sender import send_by_project

__all__ = [
    "Admin",
    "Changes",
    "Claim",
    "Consumer",
    "DeadLetter",
    "LeaseLost",
    "for_sending",
    "open_admin",
    "open_consumer",
]

_REDIS = ("redis.admin:RedisAdmin", "redis.consumer:RedisConsumer")
_AMQP = ("amqp.admin:AmqpAdmin", "amqp.consumer:AmqpConsumer")
_BROKERS = dict.fromkeys(("redis", "rediss", "sentinel"), _REDIS) | dict.fromkeys(
    ("amqp", "amqps", "pyamqp"), _AMQP
)


def open_admin(app: Celery, settings: Settings) -> Admin:
    admin: Admin = _classes(app)[0](app, settings)
    return admin


def open_consumer(app: Celery, settings: Settings) -> Consumer:
    intake: Consumer = _classes(app)[1](app, settings)
    return intake


def for_sending(producer: Any, settings: Settings) -> Any:
    """`producer`, or a stand-in whose `publish` does what else this broker needs for a GPU task."""
    driver = producer.connection.transport.driver_name
    if driver == "redis":
        send_by_project()
    return Sender(producer, settings) if driver == "py-amqp" else producer


def _classes(app: Any) -> list[Any]:
    transport = str(app.connection_for_read().transport_cls or "amqp")
    if transport not in _BROKERS:
        raise ConfigurationError(
            f"GPU tasks can't use the broker {transport}://, which can't hand out messages one at a time "
            "and take them back. Set broker_url to Redis, such as redis://localhost "
            "(`celery gpu local-redis` starts one), or to RabbitMQ, such as amqp://localhost."
        )
    return [symbol_by_name(f"{__name__}.{name}") for name in _BROKERS[transport]]
