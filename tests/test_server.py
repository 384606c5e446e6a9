"""`dbn serve`: its API, its limits, uploads that refer to other resources, and its page. Everything is on loopback."""

import http.client
import io
import json
import re
import shutil
import signal
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
import soundfile
import uvicorn
from fastapi.testclient import TestClient
from helpers import DBN, PHONE_WIDTH, ROOT, find_browser

from dbn_notebooks import InputError, load_model, train
from dbn_notebooks.inference import server
from dbn_notebooks.inference.server import ServerLimits, create_app

STORED = ROOT / "tests/formats/1"
VOICE = STORED / "voice.flac"
MARKUP = "<b>x</b>"


def encode_audio(samples, audio_format="WAV"):
    buffer = io.BytesIO()
    soundfile.write(buffer, samples, 16_000, format=audio_format)
    return buffer.getvalue()


def create_call():
    """Two utterances on the first channel and one on the second, in faint noise."""
    voice, samples = soundfile.read(VOICE)[0], np.random.default_rng(0).normal(0, 0.001, (8 * 16_000, 2))
    for onset, channel in [(1, 0), (3, 1), (6, 0)]:
        samples[onset * 16_000 :][: len(voice), channel] += voice
    return samples


def wait_until(condition, timeout=10):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "the condition was not met in time"
        time.sleep(0.02)


@pytest.fixture(scope="module")
def predictor():
    """A stored model, made to detect speech, with markup as a class name."""
    stored = load_model(STORED / "model-static").predictor
    return replace(stored, metadata=replace(stored.metadata, no_vad=False, classes=[MARKUP, "happy", "neutral", "sad"]))


@pytest.fixture(scope="module")
def client(predictor):
    with TestClient(create_app(predictor, ServerLimits(max_megabytes=1, max_seconds=20))) as client:
        yield client


@contextmanager
def serve_in_thread(app):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        instance = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
        thread = threading.Thread(target=instance.run, args=([listener],))
        thread.start()
        try:
            yield listener.getsockname()[1]
        finally:
            instance.should_exit = True
            thread.join()


def send_request(port, method, path, body=None, headers=None):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=20)
    connection.request(method, path, body, headers or {})
    response = connection.getresponse()
    return response.status, json.load(response)


def count_requests(port):
    return send_request(port, "GET", "/health")[1]["requests"]


@pytest.mark.parametrize("options", [{}, {"window": 3, "channel": 1}, {"segment": True, "channel": "all"}])
def test_response_equals_the_rows_of_predict(client, predictor, options):
    content = encode_audio(create_call())
    table = replace(load_model(STORED / "model-static"), predictor=predictor).predict(content, jobs=1, **options)
    expected = json.loads(table.assign(file="call.wav").to_json(orient="records", double_precision=15))
    as_form = client.post("/predict", params=options, files={"file": ("call.wav", content)}).json()
    assert as_form == [pytest.approx(row) for row in expected] and any(row["prediction"] for row in as_form)
    as_body = client.post("/predict", params=options, content=content).json()
    assert as_body == [row | {"file": "upload"} for row in as_form]


@pytest.mark.parametrize("level", [0, 0.05])
def test_recording_without_speech_has_no_label(client, level):
    (row,) = client.post("/predict", content=encode_audio(np.random.default_rng(0).normal(0, level, 32_000))).json()
    assert (row["prediction"], row["p_sad"], row["problem"]) == (None, None, "no speech")


@pytest.mark.parametrize(
    ("request_arguments", "status", "message"),
    [
        ({"content": b""}, 422, "empty"),
        ({"content": b"not audio" * 100}, 422, "not audio"),
        ({"content": VOICE.read_bytes()[:9000]}, 422, "truncated"),
        ({"content": VOICE.read_bytes(), "params": {"channel": 3}}, 422, "no channel 3"),
        ({"content": VOICE.read_bytes(), "params": {"window": 0.01}}, 422, "at least 0.5"),
        ({"content": VOICE.read_bytes(), "params": {"window": 3, "segment": True}}, 422, "one of them"),
        ({"content": b"x", "headers": {"content-type": "multipart/form-data; boundary=b"}}, 400, "one audio file"),
        ({"files": [("file", ("a", b"1")), ("file", ("b", b"2"))]}, 400, "one audio file"),
        ({"files": {"file": (None, str(VOICE))}}, 400, "one audio file"),
        ({"json": {"file": str(VOICE)}}, 422, "not audio"),
        ({"content": str(VOICE)}, 422, "not audio"),
        ({"content": bytes(1_000_001)}, 413, "1 MB"),
        ({"content": iter([bytes(600_000)] * 2)}, 413, "1 MB"),
        ({"content": encode_audio(np.zeros(21 * 16_000), "FLAC")}, 413, "20 s"),
        ({"content": encode_audio(np.zeros((11 * 16_000, 2)), "FLAC"), "params": {"channel": "all"}}, 413, "20 s"),
    ],
)
def test_invalid_request_is_refused_with_its_cause(client, request_arguments, status, message):
    response = client.post("/predict", **request_arguments)
    assert response.status_code == status and message in response.json()["detail"]
    assert client.get("/health").json()["requests"] == 0


def test_upload_cannot_make_the_decoder_open_a_path_or_address(client, tmp_path, monkeypatch):
    requested_paths = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requested_paths.append(self.path)
            self.send_error(404)

    monkeypatch.chdir(tmp_path)
    local_path = shutil.copy(VOICE, tmp_path / "private.flac")
    with HTTPServer(("127.0.0.1", 0), Handler) as mock:
        threading.Thread(target=mock.serve_forever, args=(0.01,), daemon=True).start()
        targets = ["private.flac", str(local_path), local_path.as_uri(), f"http://127.0.0.1:{mock.server_port}/a.flac"]
        templates = {
            "list.ffconcat": "ffconcat version 1.0\nfile '{}'\n",
            "list.m3u8": "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXT-X-MEDIA-SEQUENCE:0\n#EXTINF:2,\n{}\n#EXT-X-ENDLIST\n",
            "list.wav": "concat:{}",
        }
        uploads = [(name, template.format(target)) for name, template in templates.items() for target in targets]
        uploads += [(target, "a name is only a label") for target in targets]
        statuses = {client.post("/predict", files={"file": upload}).status_code for upload in uploads}
        mock.shutdown()
    assert statuses == {422} and requested_paths == []


def test_server_keeps_no_audio_or_features(client, tmp_path, monkeypatch):
    monkeypatch.setenv("DBN_CACHE", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert client.post("/predict", files={"file": ("a.flac", VOICE.read_bytes())}).status_code == 200
    assert list(tmp_path.iterdir()) == []


def test_openapi_describes_the_upload_and_the_rows(client):
    operation = client.get("/openapi.json").json()["paths"]["/predict"]["post"]
    assert "multipart/form-data" in operation["requestBody"]["content"] and {"413", "503"} < set(operation["responses"])
    assert "p_sad" in operation["responses"]["200"]["content"]["application/json"]["schema"]["items"]["properties"]


def test_limits_are_enforced_without_waiting_for_the_model(predictor, monkeypatch):
    release, predict_clips = threading.Event(), server.predict_clips
    monkeypatch.setattr(server, "predict_clips", lambda *arguments: release.wait(20) and predict_clips(*arguments))
    app = create_app(predictor, ServerLimits(max_seconds=5, max_requests=2, upload_timeout=0.5))
    with serve_in_thread(app) as port, ThreadPoolExecutor() as pool:
        accepted = [pool.submit(send_request, port, "POST", "/predict", VOICE.read_bytes())]
        wait_until(lambda: count_requests(port) == 1)
        assert send_request(port, "POST", "/predict", headers={"Content-Length": str(10**9)})[0] == 413
        assert send_request(port, "POST", "/predict", headers={"Content-Length": "1000"})[0] == 408
        assert send_request(port, "POST", "/predict", encode_audio(np.zeros(6 * 16_000), "FLAC"))[0] == 413
        accepted.append(pool.submit(send_request, port, "POST", "/predict", VOICE.read_bytes()))
        wait_until(lambda: count_requests(port) == 2)
        assert send_request(port, "POST", "/predict", headers={"Content-Length": "1000"})[0] == 503
        release.set()
        assert [future.result()[0] for future in accepted] == [200, 200] and count_requests(port) == 0


def test_unusable_model_or_port_is_refused_at_the_start(dbn):
    with pytest.raises(InputError, match="--enrol"):
        create_app(load_model(STORED / "model-per-speaker").predictor)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        status, _, error = dbn("serve", STORED / "model-static", "--port", listener.getsockname()[1])
    assert status == 1 and "Cannot listen on 127.0.0.1" in error


@pytest.mark.slow
def test_command_serves_on_loopback_until_interrupted():
    command = [DBN, "serve", STORED / "model-static", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            line = next(line for line in process.stderr if "Serving" in line)
            port = int(re.search(r"http://127\.0\.0\.1:(\d+)", line)[1])
            assert send_request(port, "POST", "/predict", VOICE.read_bytes())[1][0]["prediction"] == "angry"
        finally:
            process.send_signal(signal.SIGINT)
        assert process.wait(20) == 0 and "Traceback" not in process.stderr.read()


@contextmanager
def open_page(predictor, microphone_path):
    """Yield the server's page in Chromium, whose microphone plays a file. An outside request or an error fails."""
    from playwright.sync_api import sync_playwright

    program = find_browser("chromium", "chromium-browser", "google-chrome")
    flags = ["--use-fake-ui-for-media-stream", "--use-fake-device-for-media-stream", "--disable-background-networking"]
    flags += [
        f"--use-file-for-fake-audio-capture={microphone_path}",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    ]
    with serve_in_thread(create_app(predictor)) as port, sync_playwright() as playwright:
        page, urls, errors = playwright.chromium.launch(executable_path=program, args=flags).new_page(), [], []
        page.on("request", lambda request: urls.append(request.url.removeprefix("blob:")))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(f"http://127.0.0.1:{port}/")
        page.locator("#model", has_text="trained on").wait_for()
        yield page
        assert not errors and all(url.startswith((f"http://127.0.0.1:{port}/", "data:")) for url in urls)


def drop_file(page, name, content):
    transfer = page.evaluate_handle(
        """([name, bytes]) => {
          const transfer = new DataTransfer();
          transfer.items.add(new File([new Uint8Array(bytes)], name));
          return transfer;
        }""",
        [name, list(content)],
    )
    page.dispatch_event("#drop", "drop", {"dataTransfer": transfer})


@pytest.mark.slow
def test_page_predicts_dropped_chosen_and_recorded_audio(predictor, client, tmp_path):
    from playwright.sync_api import expect

    (call_path := tmp_path / "call.wav").write_bytes(encode_audio(create_call()))
    (expected,) = client.post("/predict", content=VOICE.read_bytes()).json()
    with open_page(predictor, call_path) as page:
        drop_file(page, "<img src=x>.flac", VOICE.read_bytes())
        expect(page.locator("#values")).to_contain_text(f"sad{100 * expected['p_sad']:.1f}%")
        expect(page.locator("#legend")).to_contain_text(MARKUP)
        assert page.locator("main b, main img").count() == 0

        page.set_input_files("#file", call_path)
        expect(page.locator(".segment")).to_have_count(3)
        page.select_option("#mode", label="utterances by channel")
        expect(page.locator("#timeline .track")).to_have_count(2)
        page.set_viewport_size({"width": PHONE_WIDTH, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth <= window.innerWidth")

        drop_file(page, "notes.txt", b"not audio" * 20)
        expect(page.locator("#status")).to_contain_text("notes.txt: The audio cannot be used: not audio")
        expect(page.locator("#result")).to_be_hidden()

        page.click("#record")
        expect(page.locator("#record")).to_have_text("Stop")
        page.wait_for_timeout(3000)
        page.click("#record")
        expect(page.locator("#prediction")).to_have_text(re.compile(r"\(\d+%\)$"))
        expect(page.locator("#name")).to_have_text("Microphone")
        expect(page.locator(".segment").first).to_be_visible()


@pytest.mark.slow
def test_page_shows_the_intervals_of_a_regression_model(voices):
    from playwright.sync_api import expect

    model = train(voices, "ridge", "egemaps", target=["valence", "activation"], folds=2, jobs=1)
    row = model.predict(VOICE).iloc[0]
    with open_page(model.predictor, VOICE) as page:
        page.set_input_files("#file", VOICE)
        expect(page.locator("#prediction")).to_contain_text(f"valence {row['valence']:.2f}")
        expect(page.locator("#values")).to_contain_text(f"{row['activation_low']:.2f} to {row['activation_high']:.2f}")
        expect(page.locator(".segment > div")).to_have_count(2)
