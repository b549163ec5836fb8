"""An S3 server on loopback, behind a proxy that logs requests and can drop connections."""

import http.client
import http.server
import json
import threading
from contextlib import contextmanager
from urllib.parse import unquote

import boto3
from moto.server import ThreadedMotoServer

KEY, SECRET = "AKIAROBONBTEST", "very-secret-value"


class Proxy(http.server.BaseHTTPRequestHandler):
    """moto takes any key, so this refuses all but `KEY`, except for the bucket `public`."""

    protocol_version = "HTTP/1.1"

    def answer(self):
        bucket, server = self.path.split("/")[1].partition("?")[0], self.server
        signature, sent = self.headers.get("Authorization", ""), dict(self.headers)
        if f"={KEY}/" not in signature and (signature or bucket != "public"):
            status, headers = 403, {}
            body = f"<Error><Code>InvalidAccessKeyId</Code><Message>{signature}</Message></Error>".encode()
        else:
            upstream = http.client.HTTPConnection("127.0.0.1", server.upstream)
            upstream.request(self.command, self.path, headers=sent | {"Authorization": signature or server.signed})
            response = upstream.getresponse()
            status, headers, body = response.status, dict(response.getheaders()), response.read()
            upstream.close()
        is_download = self.command == "GET" and "list-type" not in self.path and status < 300
        with server.lock:
            server.log.append((self.command, unquote(self.path), self.headers.get("Range")))
            is_dropped = is_download and server.drop(*server.log[-1][1:])
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            if name not in ("Connection", "Date", "Server"):
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body[: len(body) // 2] if is_dropped else body)
        self.close_connection = bool(is_dropped)

    do_GET = do_HEAD = answer

    def log_message(self, *_):
        pass


class Bucket(http.server.ThreadingHTTPServer):
    daemon_threads = True
    signed = f"AWS4-HMAC-SHA256 Credential={KEY}/20270101/us-east-1/s3/aws4_request, SignedHeaders=host, Signature=0"

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), Proxy)
        self.upstream, self.url = upstream, f"http://127.0.0.1:{self.server_port}"
        self.log, self.lock, self.drop = [], threading.Lock(), lambda path, span: False
        self.client = boto3.client(
            "s3",
            "us-east-1",
            endpoint_url=f"http://127.0.0.1:{upstream}",
            aws_access_key_id=KEY,
            aws_secret_access_key=SECRET,
        )
        for name in ("private", "public"):
            self.client.create_bucket(Bucket=name)

    def upload(self, folder, prefix, bucket="private"):
        for path in (path for path in folder.rglob("*") if path.is_file()):
            self.client.put_object(Bucket=bucket, Key=f"{prefix}/{path.relative_to(folder)}", Body=path.read_bytes())
        return f"s3://{bucket}/{prefix}"

    def downloads(self, suffix=""):
        return [
            path
            for method, path, _ in self.log
            if method == "GET" and "list-type" not in path and path.endswith(suffix)
        ]

    def credentials(self, key=KEY):
        return json.dumps({"aws_access_key_id": key, "aws_secret_access_key": SECRET, "endpoint_url": self.url})


@contextmanager
def s3_server():
    moto = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    moto.start()
    bucket = Bucket(moto.get_host_and_port()[1])
    threading.Thread(target=bucket.serve_forever, daemon=True).start()
    try:
        yield bucket
    finally:
        bucket.shutdown()
        bucket.server_close()
        moto.stop()
