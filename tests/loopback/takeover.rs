//! The preloaded library and the launcher, on real programs. Pods of a sandbox share 127.0.0.1, so
//! each test has ports of its own.

use std::{
    net::{IpAddr, Ipv4Addr},
    os::unix::process::ExitStatusExt,
    process::Stdio,
};

use anyhow::{Context, ensure};
use borough_api::v1::{EdgesRequest, port_coverage::State};
use borough_config::{Mode, pod};
use borough_demo::{
    app,
    sandbox::{Pod, ServiceSpec, eventually},
};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    net::{TcpSocket, TcpStream},
    process::{Child, Command},
};

use crate::mesh::*;

const BOROUGH: &str = env!("CARGO_BIN_EXE_borough");
const LAUNCHER: &str = env!("CARGO_BIN_EXE_borough-launcher");

/// Both pods use `port`, as does api's Service.
async fn twins(port: u16) -> Mesh {
    let mut mesh = Mesh::lay_out(|sandbox, web, api| {
        sandbox.put_service(ServiceSpec::of("api", port, port)).unwrap();
        sandbox
            .put_service(ServiceSpec {
                address: Some([127, 0, 0, 97].into()),
                ..ServiceSpec::of("web", SERVICE_PORT, port)
            })
            .unwrap();
        (web.ports, api.ports) = (vec![port], vec![port]);
    });
    mesh.web.proxy.mode = Mode::Preload;
    mesh.plane = Some(mesh.sandbox.start_plane().await.unwrap());
    mesh.api_proxy = Some(mesh.api.start_proxy().await.unwrap());
    mesh.web_proxy = Some(mesh.web.start_proxy().await.unwrap());
    mesh
}

#[derive(Clone, Copy, PartialEq)]
enum By {
    Library,
    Launcher,
    /// As a dynamically linked app is under the launcher.
    Both,
}

fn in_pod(pod: &Pod, by: By, words: &str) -> Command {
    let is_launched = by != By::Library;
    let folder = pod.proxy.state_dir.join(pod::TAKEOVER_FOLDER);
    let mut command = Command::new(if is_launched { LAUNCHER } else { BOROUGH });
    command.args(is_launched.then_some(BOROUGH));
    if by != By::Launcher {
        command.env("LD_PRELOAD", folder.join(pod::LIBRARY_FILE));
    }
    command.env("BOROUGH_TAKEOVER_SOCKET", folder.join(pod::SOCKET_FILE));
    command.arg("demo-app").args(words.split(' ')).kill_on_drop(true);
    command
}

/// HTTP on all addresses.
fn serve(pod: &Pod, by: By, port: u16) -> Child {
    in_pod(pod, by, &format!("serve --http {port} --grpc 0 --greeter 0")).spawn().unwrap()
}

async fn stop(mut child: Child) -> std::process::ExitStatus {
    assert!(
        Command::new("sh")
            .arg("-c")
            .arg(format!("kill {}", child.id().unwrap()))
            .status()
            .await
            .unwrap()
            .success()
    );
    soon(child.wait()).await.unwrap()
}

async fn await_state(mesh: &Mesh, port: u16, state: State) {
    let covered = eventually(async || {
        let coverage = mesh
            .admin()
            .health()
            .await?
            .proxies
            .into_iter()
            .find_map(|proxy| proxy.coverage)
            .context("none")?;
        ensure!(
            coverage.ports.iter().any(|it| it.port == u32::from(port) && it.state() == state),
            "{coverage:?}"
        );
        Ok(())
    });
    covered.await.unwrap();
}

async fn get(from: Ipv4Addr, to: impl Into<IpAddr>, port: u16) -> anyhow::Result<u16> {
    let socket = TcpSocket::new_v4()?;
    socket.bind((from, 0).into())?;
    app::get(socket.connect((to.into(), port).into()).await?, "web", "/").await
}

#[tokio::test]
async fn an_app_is_moved_so_that_it_can_call_and_be_called_at_one_port() {
    for (by, port) in [(By::Library, 17_701), (By::Launcher, 17_702), (By::Both, 17_708)] {
        let mut mesh = twins(port).await;
        let (app, api) = (serve(&mesh.web, by, port), listen_in(&mesh.api, port));
        await_state(&mesh, port, State::TakenOver).await;

        for _ in ["before", "after a restart of the proxy"] {
            let _call = mesh.web.connect("api", port).await.unwrap();
            assert_eq!(soon(api.accept()).await.unwrap().1.ip(), mesh.api.address);
            let by_name = mesh.api.resolve("web").await.unwrap();
            assert_eq!(get(mesh.api.address, by_name, SERVICE_PORT).await.unwrap(), 200);
            for address in [IpAddr::V4(Ipv4Addr::LOCALHOST), mesh.web.address.into()] {
                assert_eq!(get(mesh.api.address, address, port).await.unwrap(), 200);
            }
            mesh.web_proxy = None;
            assert!(
                TcpStream::connect((mesh.web.address, port)).await.is_err(),
                "nothing gets round the proxy"
            );
            mesh.web_proxy = Some(mesh.web.start_proxy().await.unwrap());
        }

        get(mesh.api.address, mesh.web.address, port).await.unwrap();
        eventually(async || {
            let edges = mesh.admin().edges(EdgesRequest::default()).await?.edges;
            let plain = edges
                .into_iter()
                .find(|edge| edge.client_spiffe_id.is_empty())
                .context("none is in plaintext")?;
            ensure!(plain.client.context("no client")?.name == "api" && plain.requests > 0);
            Ok(())
        })
        .await
        .unwrap();

        assert!(stop(app).await.success());
        await_state(&mesh, port, State::NotListening).await;
        eventually(async || {
            TcpStream::connect((mesh.web.address, port))
                .await
                .err()
                .context("a TCP probe still passes")
        })
        .await
        .unwrap();
    }
}

#[tokio::test]
async fn with_no_answer_from_the_proxy_the_app_binds_as_before_and_is_reported_open() {
    for (by, port) in [(By::Library, 17_703), (By::Launcher, 17_704)] {
        let mut mesh = twins(port).await;
        mesh.web_proxy = None;
        let app = serve(&mesh.web, by, port);
        eventually(async || get(mesh.api.address, mesh.web.address, port).await).await.unwrap();
        mesh.web_proxy = Some(mesh.web.start_proxy().await.unwrap());
        await_state(&mesh, port, State::Open).await;
        assert!(stop(app).await.success());
    }
}

#[tokio::test]
async fn a_port_that_the_app_then_binds_to_loopback_itself_is_private_again() {
    for (by, port) in [(By::Library, 17_705), (By::Launcher, 17_706)] {
        let mesh = twins(port).await;
        let app = serve(&mesh.web, by, port);
        await_state(&mesh, port, State::TakenOver).await;
        stop(app).await;
        let app = in_pod(
            &mesh.web,
            by,
            &format!("serve --http {port} --grpc 0 --greeter 0 --address 127.0.0.1"),
        )
        .spawn()
        .unwrap();
        await_state(&mesh, port, State::Private).await;
        let mut rival = in_pod(&mesh.web, by, &format!("serve --http {port} --grpc 0 --greeter 0"));
        assert!(
            !rival.stderr(Stdio::null()).status().await.unwrap().success(),
            "the port is in use"
        );
        for (address, port) in [
            (mesh.api.resolve("web").await.unwrap(), SERVICE_PORT),
            (mesh.web.address.into(), port),
        ] {
            assert!(get(mesh.api.address, address, port).await.is_err());
        }
        stop(app).await;
    }
}

#[tokio::test]
async fn the_library_brings_a_dial_of_a_literal_address_into_the_mesh() {
    let (port, mesh) = (17_707, twins(17_707).await);
    tokio::spawn(app::serve_greeter(listen_in(&mesh.api, port)));
    for address in ["127.0.0.98".to_owned(), mesh.api.address.to_string()] {
        let greeted = in_pod(&mesh.web, By::Library, &format!("greet {address}:{port}"))
            .stderr(Stdio::null())
            .status()
            .await
            .unwrap();
        assert_eq!(
            greeted.success(),
            address != "127.0.0.98",
            "localhost's addresses are left alone"
        );
    }
    mesh.api_row(|row| row.tcp.is_some_and(|tcp| tcp.opened == 1)).await;
}

#[tokio::test]
async fn the_launcher_passes_signals_and_the_exit_status_through() {
    let launch = |words: &[&str]| {
        let mut command = Command::new(LAUNCHER);
        command
            .args(words)
            .env("BOROUGH_TAKEOVER_SOCKET", "")
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap()
    };
    for (words, code) in [
        (&["sh", "-c", "exit 42"][..], 42),
        (&["sh", "-c", "kill -KILL $$"], 137),
        (&["no-such-program"], 127),
        (&[], 2),
    ] {
        assert_eq!(launch(words).wait().await.unwrap().code(), Some(code));
    }
    let mut app = launch(&[
        "sh",
        "-c",
        "trap 'exit 7' TERM; echo ready; for i in $(seq 600); do sleep 0.1; done",
    ]);
    BufReader::new(app.stdout.take().unwrap()).lines().next_line().await.unwrap();
    assert_eq!(stop(app).await.into_raw(), 7 << 8);
}
