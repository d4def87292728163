-- Queues a project's message. KEYS: the queue's list. ARGV: the message.
put('LPUSH', KEYS[1], ARGV[1])
