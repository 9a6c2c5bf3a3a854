"""What Prometheus reads. No label holds anything that a client chose."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100)


class Metrics:
    def __init__(self) -> None:
        self.registry = own = CollectorRegistry()
        ProcessCollector(registry=own)
        self.requests = Counter("cb_requests", "Requests answered.", ["route", "status"], registry=own)
        self.seconds = Histogram(
            "cb_request_seconds", "To an answer's last byte.", ["route"], buckets=SECONDS, registry=own
        )
        self.tokens = Counter("cb_tokens", "Tokens read and written.", ["kind"], registry=own)
        self.queue = Gauge("cb_queue", "Texts or pictures that are being worked on or waiting.", registry=own)
