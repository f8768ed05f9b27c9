//! Drives Chromium by WebDriver.

use std::{
    env, fs,
    io::{BufRead, BufReader},
    os::unix::{fs::MetadataExt, process::CommandExt},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

use anyhow::{Result, ensure};
use borough_demo::sandbox::eventually;
use http::Request;
use http_body_util::BodyExt;
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::net::TcpStream;

pub const TAB: &str = "\u{e004}";
pub const ENTER: &str = "\u{e007}";
pub const HOME: &str = "\u{e011}";

const FLAGS: [&str; 11] = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-dev-shm-usage",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.*",
    "--window-size=1360,900",
];

/// One browser, with a profile of its own.
pub struct Browser {
    driver: Child,
    address: String,
    session: String,
    home: TempDir,
}

impl Browser {
    pub async fn start() -> Self {
        let home = tempfile::tempdir().unwrap();
        let mut command = Command::new(on_path("chromedriver"));
        command.arg("--port=0").env("HOME", home.path()).env("TMPDIR", home.path());
        let mut driver = command.process_group(0).stdout(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(driver.stdout.as_mut().unwrap()).lines();
        let port = lines.find_map(|line| {
            line.unwrap().split_once("successfully on port ")?.1.trim_end_matches('.').parse().ok()
        });
        let port: u16 = port.expect("chromedriver did not start");
        let mut browser =
            Self { driver, address: format!("127.0.0.1:{port}"), session: String::new(), home };

        // Chromium's sandbox does not start as root.
        let is_root = browser.home.path().metadata().unwrap().uid() == 0;
        let flags: Vec<_> = FLAGS.into_iter().chain(is_root.then_some("--no-sandbox")).collect();
        let wanted = json!({"capabilities": {"alwaysMatch": {
            "goog:chromeOptions": {"binary": on_path("chromium"), "args": flags},
            // The dashboard's certificate is for its Service, which only a login proxy dials.
            "acceptInsecureCerts": true,
            "goog:loggingPrefs": {"browser": "ALL"},
        }}});
        let session = browser.post("", wanted).await.unwrap();
        browser.session = format!("/{}", session["sessionId"].as_str().unwrap());
        browser
    }

    /// Does what a login proxy would: adds a header to every request.
    pub async fn send_header(&self, name: &str, value: &str) {
        self.devtools("Network.enable", json!({})).await;
        self.devtools("Network.setExtraHTTPHeaders", json!({"headers": {name: value}})).await;
    }

    pub async fn open(&self, url: &str) {
        self.post("/url", json!({"url": url})).await.unwrap();
    }

    pub async fn eval(&self, expression: &str) -> Value {
        self.try_eval(expression).await.unwrap()
    }

    pub async fn until(&self, condition: &str) {
        let waited = eventually(async || {
            ensure!(self.try_eval(condition).await? == true, "this stayed false: {condition}");
            Ok(())
        });
        if let Err(error) = waited.await {
            panic!("{error}\n{}", self.eval("document.body.innerText").await);
        }
    }

    /// Waits until something that matches `selector` is visible and has `text` in it.
    pub async fn until_shown(&self, selector: &str, text: &str) {
        let [selector, text] = [selector, text].map(Value::from);
        self.until(&format!(
            "[...document.querySelectorAll({selector})].some(it => it.checkVisibility() && it.textContent.includes({text}))"
        ))
        .await;
    }

    pub async fn texts(&self, selector: &str) -> Vec<String> {
        let all = format!(
            "[...document.querySelectorAll({})].map(it => it.textContent)",
            json!(selector)
        );
        serde_json::from_value(self.eval(&all).await).unwrap()
    }

    pub async fn click(&self, selector: &str) {
        let found = self.post("/element", json!({"using": "css selector", "value": selector}));
        let found = found.await.unwrap();
        let element = found.as_object().unwrap().values().next().unwrap().as_str().unwrap();
        self.post(&format!("/element/{element}/click"), json!({})).await.unwrap();
    }

    pub async fn press(&self, keys: &str) {
        let strokes = keys.chars().flat_map(|key| {
            ["keyDown", "keyUp"].map(|kind| json!({"type": kind, "value": key.to_string()}))
        });
        let keyboard =
            json!({"type": "key", "id": "keyboard", "actions": Value::from_iter(strokes)});
        self.post("/actions", json!({"actions": [keyboard]})).await.unwrap();
    }

    /// Presses Tab until the focus is on something that matches `selector`.
    pub async fn tab_to(&self, selector: &str) {
        for _ in 0..60 {
            self.press(TAB).await;
            if self.eval(&format!("document.activeElement.matches({})", json!(selector))).await
                == true
            {
                return;
            }
        }
        panic!("the keyboard does not reach {selector}");
    }

    /// What the console got since this was last asked. Violations of the policy go there too.
    pub async fn console(&self) -> Vec<String> {
        let entries = self.post("/se/log", json!({"type": "browser"})).await.unwrap();
        entries.as_array().unwrap().iter().map(|entry| entry["message"].to_string()).collect()
    }

    pub async fn emulate(&self, width: u32, theme: &str) {
        let screen =
            json!({"width": width, "height": 1220, "deviceScaleFactor": 1, "mobile": false});
        self.devtools("Emulation.setDeviceMetricsOverride", screen).await;
        let media = json!({"features": [{"name": "prefers-color-scheme", "value": theme}]});
        self.devtools("Emulation.setEmulatedMedia", media).await;
    }

    /// Into `target/tmp/screenshots`, for whoever changes the looks.
    pub async fn screenshot(&self, name: &str) {
        let shot = self.devtools("Page.captureScreenshot", json!({})).await;
        let png = data_encoding::BASE64.decode(shot["data"].as_str().unwrap().as_bytes()).unwrap();
        let dir = Path::new(env!("CARGO_TARGET_TMPDIR")).join("screenshots");
        fs::create_dir_all(&dir).unwrap();
        fs::write(dir.join(format!("{name}.png")), png).unwrap();
    }

    pub async fn devtools(&self, command: &str, params: Value) -> Value {
        self.post("/goog/cdp/execute", json!({"cmd": command, "params": params})).await.unwrap()
    }

    async fn try_eval(&self, expression: &str) -> Result<Value> {
        self.post("/execute/sync", json!({"script": format!("return {expression}"), "args": []}))
            .await
    }

    async fn post(&self, command: &str, body: Value) -> Result<Value> {
        let stream = TokioIo::new(TcpStream::connect(&self.address).await?);
        let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await?;
        tokio::spawn(connection);
        let request = Request::post(format!("/session{}{command}", self.session));
        let request = request.header("host", &self.address).body(body.to_string())?;
        let (head, body) = sender.send_request(request).await?.into_parts();
        let mut answer: Value = serde_json::from_slice(&body.collect().await?.to_bytes())?;
        ensure!(head.status.is_success(), "{command}: {}", answer["value"]["message"]);
        Ok(answer["value"].take())
    }
}

impl Drop for Browser {
    /// The driver leads a process group, which its browser is in.
    fn drop(&mut self) {
        let group = format!("kill -s KILL -- -{}", self.driver.id());
        let _ = Command::new("sh").args(["-c", &group]).status();
        let _ = self.driver.wait();
    }
}

fn on_path(program: &str) -> PathBuf {
    let path = env::var_os("PATH").unwrap_or_default();
    let found = env::split_paths(&path).map(|dir| dir.join(program)).find(|file| file.is_file());
    found.unwrap_or_else(|| {
        panic!("{program} is not on the path; install chromium and chromium-driver")
    })
}
