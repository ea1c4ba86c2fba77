"""`tfga.train` with a short lease and few retries: python -m tests.storage.short_timeouts FLAGS"""

if __name__ == "__main__":
    from tfga.cli import train
    from tfga.storage import lock
    from tfga.storage.object_store import client

    lock.LEASE_SECONDS = client.RETRY_SECONDS = 2
    train.main()
