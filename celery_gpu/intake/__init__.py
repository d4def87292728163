"""The broker: depths, claims, leases, dead letters, and what workers tell each other."""

from typing import TYPE_CHECKING, Any

from celery.utils.imports import symbol_by_name

from ..errors import ConfigurationError
from .base import Changes, Claim, DeadLetter, Intake, LeaseLost, Store
lazy from .amqp.sender import Sender

if TYPE_CHECKING:
    from celery import Celery

    from ..settings import Settings

__all__ = [
    "Changes",
    "Claim",
    "DeadLetter",
    "Intake",
    "LeaseLost",
    "Store",
    "for_sending",
    "open_intake",
    "open_store",
]

_REDIS = ("redis.store:RedisStore", "redis.intake:RedisIntake")
_AMQP = ("amqp.store:AmqpStore", "amqp.intake:AmqpIntake")
_BROKERS = dict.fromkeys(("redis", "rediss", "sentinel"), _REDIS) | dict.fromkeys(
    ("amqp", "amqps", "pyamqp"), _AMQP
)


def open_store(app: Celery, settings: Settings) -> Store:
    store: Store = _classes(app)[0](app, settings)
    return store


def open_intake(app: Celery, settings: Settings) -> Intake:
    intake: Intake = _classes(app)[1](app, settings)
    return intake


def for_sending(producer: Any, settings: Settings) -> Any:
    """`producer`, or a stand-in whose `publish` does what else this broker needs for a GPU task."""
    if producer.connection.transport.driver_name != "py-amqp":
        return producer
    return Sender(producer, settings.lanes)


def _classes(app: Any) -> list[Any]:
    transport = str(app.connection_for_read().transport_cls or "amqp")
    if transport not in _BROKERS:
        raise ConfigurationError(
            f"GPU tasks can't use the broker {transport}://, which can't hand out messages one at a time "
            "and take them back. Set broker_url to Redis, such as redis://localhost "
            "(`celery gpu local-redis` starts one), or to RabbitMQ, such as amqp://localhost."
        )
    return [symbol_by_name(f"{__name__}.{name}") for name in _BROKERS[transport]]
