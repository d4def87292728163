"""RabbitMQ 4, with classic or quorum queues."""
