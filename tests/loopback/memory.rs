//! Overloads at the default limit. A proxy stays within its budget, and its other callers lose nothing.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::ensure;
use borough_api::{listen, v1::EdgesRequest};
use borough_demo::{
    app,
    sandbox::{Pod, Process, ServiceSpec, eventually},
};
use borough_pki::tls;
use borough_proxy::Memory;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpSocket, TcpStream},
    task::JoinSet,
};

use crate::{mesh::*, tunnel::open_frame};

const MIB: usize = 1 << 20;
/// The proxy's limit of 128 MiB, without the room for the program itself.
const MOST_HELD: usize = 112 * MIB;
const CALM_PORT: u16 = 17_692;
/// The test's own sockets keep little, so that the data waits at the proxies.
const SMALL_BUFFER: u32 = 8192;

/// Two pods of web overload api. Meanwhile till calls another port of api, and so does web itself.
struct Overload {
    tasks: JoinSet<()>,
    answers: [Arc<AtomicUsize>; 2],
    second_web: Pod,
    till: Pod,
    _proxies: [Process; 2],
    mesh: Mesh,
}

impl Overload {
    async fn start() -> Self {
        let mut mesh = Mesh::start_with(|sandbox, _, api| {
            api.ports.push(CALM_PORT);
            let calm = ServiceSpec::of("calm", SERVICE_PORT, CALM_PORT);
            sandbox.put_service(ServiceSpec { app: "api".into(), ..calm }).unwrap();
        })
        .await;
        let (second_web, web_proxy) = start_pod(&mut mesh.sandbox, "shop", "web", &[]).await;
        let (till, till_proxy) = start_pod(&mut mesh.sandbox, "shop", "till", &[]).await;
        let mut tasks = JoinSet::new();
        tasks.spawn(app::serve_http(listen_in(&mesh.api, CALM_PORT)));
        let answers = [(); 2].map(|()| Arc::<AtomicUsize>::default());
        for (pod, answers) in [&till, &mesh.web].into_iter().zip(answers.clone()) {
            let address = (pod.resolve("calm").await.unwrap(), SERVICE_PORT);
            tasks.spawn(async move {
                loop {
                    let stream = TcpStream::connect(address).await.unwrap();
                    assert_eq!(app::get(stream, "calm", "/").await.unwrap(), 200);
                    answers.fetch_add(1, Relaxed);
                    tokio::time::sleep(Duration::from_millis(20)).await;
                }
            });
        }
        let mut overload =
            Self { tasks, answers, second_web, till, _proxies: [web_proxy, till_proxy], mesh };
        overload.await_answers().await;
        overload
    }

    /// Hands api's listener to `serve`, and leaves an unused one in its place.
    fn play_app<F>(&mut self, serve: impl FnOnce(TcpListener) -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let address = self.mesh.app.local_addr().unwrap();
        self.mesh.app = listen_in(&self.mesh.api, 0);
        let listener = listen::bind_with(address, |socket| {
            socket.set_recv_buffer_size(SMALL_BUFFER)?;
            socket.set_send_buffer_size(SMALL_BUFFER)
        });
        self.tasks.spawn(serve(listener.unwrap()));
    }

    /// The pods of web take turns by `number`.
    async fn dial(&self, number: usize) -> TcpStream {
        let web = [&self.mesh.web, &self.second_web][number % 2];
        let socket = TcpSocket::new_v4().unwrap();
        socket.set_recv_buffer_size(SMALL_BUFFER).unwrap();
        socket.connect((web.resolve("api").await.unwrap(), SERVICE_PORT).into()).await.unwrap()
    }

    /// Waits until each steady caller has had some more answers. Fails if either has lost a request.
    async fn await_answers(&mut self) {
        let goals = self.answers.each_ref().map(|answers| answers.load(Relaxed) + 5);
        let answered = eventually(async || {
            let mut pairs = self.answers.iter().zip(goals);
            ensure!(pairs.all(|(answers, goal)| answers.load(Relaxed) >= goal), "too few answers");
            Ok(())
        });
        tokio::select! {
            answered = answered => answered.unwrap(),
            ended = self.tasks.join_next() => panic!("a steady caller or the app has ended: {ended:?}"),
        }
    }

    /// Waits until the metrics show refusals for lack of memory, and checks that they are all web's.
    async fn await_refusals(&self) {
        let client = self.mesh.admin();
        let refused = eventually(async || {
            let window = Duration::from_secs(600).try_into().ok();
            let edges =
                client.edges(EdgesRequest { window, ..EdgesRequest::default() }).await?.edges;
            let refused =
                Vec::from_iter(edges.into_iter().filter(|edge| !edge.refusals.is_empty()));
            ensure!(!refused.is_empty(), "nothing is refused");
            Ok(refused)
        });
        for edge in refused.await.unwrap() {
            assert_eq!(edge.client.as_ref().unwrap().name, "web", "{edge:?}");
            assert!(edge.refusals.iter().all(|refusals| refusals.reason == "memory"), "{edge:?}");
        }
    }

    fn api_memory(&self) -> &Memory {
        &self.mesh.api.proxy.memory
    }

    /// Ends the overload by dropping `load`, and checks the whole of it.
    async fn finish(mut self, load: impl Sized) {
        self.await_refusals().await;
        self.await_answers().await;
        drop(load);
        self.await_answers().await;
        self.tasks.shutdown().await;
        for pod in [&self.mesh.api, &self.mesh.web, &self.second_web, &self.till] {
            let memory = &pod.proxy.memory;
            eprintln!("{} held up to {} MiB", pod.name, memory.peak() / MIB);
            assert!(memory.peak() < MOST_HELD, "{} held {}", pod.name, memory.peak());
            let freed = eventually(async || {
                ensure!(memory.used() < MIB, "{} still holds {}", pod.name, memory.used());
                Ok(())
            });
            freed.await.unwrap();
        }
    }
}

async fn never_read(listener: TcpListener) {
    let mut held = Vec::new();
    loop {
        held.push(listen::accept(&listener).await);
    }
}

/// Sends HTTP/2 requests with 150 KB of headers each, and reads nothing. It stops if it is cut off.
async fn send_large_heads(client: &mut TcpStream, streams: u32) -> std::io::Result<()> {
    const HEADERS: u8 = 1;
    const SETTINGS: u8 = 4;
    const CONTINUATION: u8 = 9;
    const END_HEADERS: u8 = 4;
    let frame = |kind, flags, stream: u32, payload: &[u8]| {
        let length = (payload.len() as u32).to_be_bytes();
        [&length[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
    };
    // `GET / http`, and then a header `a` with a value of 150,000 bytes.
    let block =
        [&[0x82, 0x84, 0x86, 0, 1, b'a', 0x7f, 0xf1, 0x92, 0x09][..], &[b'x'; 150_000]].concat();
    client.write_all(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n").await?;
    client.write_all(&frame(SETTINGS, 0, 0, &[])).await?;
    for stream in (0..streams).map(|number| 2 * number + 1) {
        let fragments = block.chunks(16_384);
        let last = fragments.len() - 1;
        for (place, fragment) in fragments.enumerate() {
            let kind = if place == 0 { HEADERS } else { CONTINUATION };
            let flags = if place == last { END_HEADERS } else { 0 };
            client.write_all(&frame(kind, flags, stream, fragment)).await?;
        }
    }
    Ok(())
}

#[tokio::test]
async fn a_thousand_streams_of_large_heads_on_one_connection_cost_no_other_request() {
    let mut overload = Overload::start().await;
    overload.play_app(never_read);
    let mut client = overload.dial(0).await;
    soon(send_large_heads(&mut client, 1000)).await.unwrap();
    overload.finish(client).await;
}

#[tokio::test]
async fn a_thousand_streams_of_large_heads_on_many_connections_cost_no_other_request() {
    let mut overload = Overload::start().await;
    overload.play_app(never_read);
    let mut clients = Vec::new();
    for number in 0..20 {
        let mut client = overload.dial(number).await;
        let _ = soon(send_large_heads(&mut client, 50)).await;
        clients.push(client);
    }
    assert!(overload.api_memory().peak() > overload.api_memory().budget() / 2);
    overload.finish(clients).await;
}

#[tokio::test]
async fn a_thousand_slow_readers_cost_no_other_request() {
    let mut overload = Overload::start().await;
    overload.play_app(async |listener| {
        let response: Arc<[u8]> =
            [&b"HTTP/1.1 200 OK\r\n\r\n"[..], &vec![b'x'; 4 * MIB]].concat().into();
        let mut responses = JoinSet::new();
        loop {
            let (mut server, _) = listen::accept(&listener).await;
            let response = response.clone();
            responses.spawn(async move {
                server.read_u8().await?;
                server.write_all(&response).await
            });
        }
    });
    let mut clients = Vec::new();
    for number in 0..1000 {
        let mut client = overload.dial(number).await;
        client.write_all(b"GET / HTTP/1.1\r\n\r\n").await.unwrap();
        // The next begins when this one's response has begun, or it has been cut off.
        let _ = soon(client.read_u8()).await;
        clients.push(client);
    }
    assert!(overload.api_memory().peak() > overload.api_memory().budget() / 2);
    overload.finish(clients).await;
}

#[tokio::test]
async fn a_caller_that_only_holds_connections_costs_no_other_request() {
    let mut overload = Overload::start().await;
    // The proxy keeps a connection that only its server has closed, and the test needs no descriptor for it.
    overload.play_app(async |listener| {
        loop {
            listen::accept(&listener).await;
        }
    });
    let keyring = overload.mesh.keyring_of(&overload.second_web).await;
    let opens = Vec::from_iter((0..=255).flat_map(|session| open_frame(session, APP_PORT, &[])));
    let mut tunnels = Vec::new();
    for _ in 0..42 {
        let mut tunnel = overload.mesh.raw_tunnel(&keyring, tls::TUNNEL).await.unwrap();
        tunnel.write_all(&opens).await.unwrap();
        // Each session gets a reply of four bytes, so the proxy has now begun on this tunnel.
        soon(tunnel.read_exact(&mut [0; 256 * 4])).await.unwrap();
        tunnels.push(tunnel);
    }
    overload.finish(tunnels).await;
}
