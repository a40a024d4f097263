"""moto's S3, on the loopback interface."""

import threading
import uuid

import boto3
from conftest import DUMMY_AWS
from moto.server import create_backend_app
from werkzeug.serving import WSGIRequestHandler, make_server


class Quiet(WSGIRequestHandler):
    def log(self, *_):
        pass


class Bucket:
    """A bucket of its own, whose requests fail while `fails(method, path, query)` says so.

    `relay(request, answer)` may watch a request, or change the body that `answer()` gives.
    """

    def __init__(self):
        moto, self.fails = create_backend_app("s3"), lambda *_: False
        self.relay = lambda request, answer: answer()
        # The Authorization header of the latest request.
        self.signature = None

        def app(request, respond):
            self.signature = request.get("HTTP_AUTHORIZATION")
            if self.fails(request["REQUEST_METHOD"], request["PATH_INFO"], request["QUERY_STRING"]):
                respond("500 Internal Server Error", [("Connection", "close")])
                return [b""]
            return self.relay(request, lambda: moto(request, respond))

        self.server = make_server("127.0.0.1", 0, app, threaded=True, request_handler=Quiet)
        threading.Thread(target=self.server.serve_forever, args=[0.01]).start()
        url = f"http://127.0.0.1:{self.server.server_port}"
        self.variables = DUMMY_AWS | {"AWS_ENDPOINT_URL": url, "AWS_MAX_ATTEMPTS": 2}
        self.bucket = boto3.resource("s3", endpoint_url=url).create_bucket(Bucket=str(uuid.uuid4()))

    def url(self, key):
        return f"s3://{self.bucket.name}/{key}"

    def put(self, key, body):
        self.bucket.put_object(Key=key, Body=body)
        return self.url(key)

    def text(self, key):
        return self.bucket.Object(key).get()["Body"].read().decode()

    def names(self):
        return [one.key for one in self.bucket.objects.all()]

    def uploads(self):
        """Those that were begun, and neither finished nor aborted."""
        return list(self.bucket.multipart_uploads.all())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.server.shutdown()
