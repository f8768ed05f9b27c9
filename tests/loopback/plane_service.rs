//! Stands in for a plane's Service: it passes each connection to the first replica that is ready.

use std::{
    net::{IpAddr, SocketAddr},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use borough_config::ports;
use borough_demo::{app, sandbox::Sandbox};
use tokio::net::{TcpListener, TcpStream};

pub struct PlaneService {
    pub address: String,
    turned_away: Arc<AtomicUsize>,
}

impl PlaneService {
    pub async fn start(sandbox: &Sandbox, replicas: u8) -> Self {
        let listener = TcpListener::bind(sandbox.plane_address(0)).await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let replicas =
            Vec::from_iter((0..replicas).map(|ordinal| sandbox.replica_address(ordinal, 0).ip()));
        let turned_away = Arc::<AtomicUsize>::default();
        tokio::spawn(serve(listener, replicas, turned_away.clone()));
        Self { address, turned_away }
    }

    /// How many connections have found no ready replica.
    pub fn turned_away(&self) -> usize {
        self.turned_away.load(Ordering::Relaxed)
    }
}

pub async fn is_ready(replica: IpAddr) -> bool {
    let Ok(stream) = TcpStream::connect((replica, ports::HEALTH)).await else { return false };
    app::get(stream, "plane", "/ready").await.is_ok_and(|status| status == 200)
}

async fn serve(listener: TcpListener, replicas: Vec<IpAddr>, turned_away: Arc<AtomicUsize>) {
    loop {
        let mut caller = listener.accept().await.unwrap().0;
        let Some(mut replica) = dial(&replicas).await else {
            turned_away.fetch_add(1, Ordering::Relaxed);
            continue;
        };
        caller.set_nodelay(true).unwrap();
        replica.set_nodelay(true).unwrap();
        tokio::spawn(async move { tokio::io::copy_bidirectional(&mut caller, &mut replica).await });
    }
}

async fn dial(replicas: &[IpAddr]) -> Option<TcpStream> {
    for &replica in replicas {
        if is_ready(replica).await {
            return TcpStream::connect(SocketAddr::new(replica, ports::CONTROL)).await.ok();
        }
    }
    None
}
