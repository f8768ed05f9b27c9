//! Proxies that carry nothing, and speak to the plane as real ones do: each has its own certificate,
//! address and connection, follows discovery with the digests that it holds, and reports four busy series
//! every second.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    net::Ipv4Addr,
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use borough_api::{
    batch,
    catalog::digest::key_hash,
    channel,
    v1::{
        CounterReport, Direction, Hello, NamespaceDigest, ReportRequest, SeriesDelta, SeriesKey,
        ServicesInUse, WatchRequest, report_request::Message as Say,
        report_response::Message as Reply, report_service_client::ReportServiceClient,
    },
};
use borough_config::{Capabilities, TrustDomain, VERSION, ports};
use borough_pki::tls::Keyring;
use bytes::Bytes;
use prost::Message;
use tokio::{
    net::TcpSocket,
    sync::{mpsc, watch},
    task::JoinSet,
    time::{MissedTickBehavior, interval_at, sleep, timeout},
};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Streaming, client::Grpc, transport::Channel};
use tonic_prost::ProstCodec;

use super::PORT;
use crate::{cluster::Pod, plane::Running};

const PATIENCE: Duration = Duration::from_secs(300);
const SECOND: Duration = Duration::from_secs(1);
/// Requests a second by latency bucket: 105 in all, from 2 to 8 ms.
const LATENCIES: [u64; 16] = [1, 3, 8, 14, 18, 17, 13, 10, 7, 5, 3, 2, 1, 1, 1, 1];
const FIRST_BUCKET: u32 = 57;

pub struct Simulated {
    keyring: Arc<Keyring>,
    trust_domain: TrustDomain,
    source: Ipv4Addr,
    keys: Vec<SeriesKey>,
    last_sequence: AtomicU64,
    /// The keys of its own Service, and of those that it calls.
    in_use: Vec<String>,
    /// The digest of each namespace, as of the last whole state.
    held: Mutex<BTreeMap<String, Vec<u8>>>,
}

/// All the proxies, connected.
pub struct Crowd {
    tasks: JoinSet<Result<Infallible>>,
    news: mpsc::UnboundedReceiver<(News, Instant)>,
    backfill: watch::Sender<()>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum News {
    /// It has the whole catalog, and the plane has acknowledged a report.
    Served,
    Changed,
    Backfilled,
}

/// A `WatchResponse` whose Services stay encoded: real proxies would decode them on other machines.
#[derive(prost::Message)]
struct Outline {
    #[prost(bytes = "bytes", repeated, tag = 3)]
    services: Vec<Bytes>,
    #[prost(bool, tag = 4)]
    synced: bool,
    #[prost(bytes = "vec", repeated, tag = 80)]
    kept_digests: Vec<Vec<u8>>,
    #[prost(message, optional, tag = 81)]
    digest: Option<NamespaceDigest>,
}

/// A `ServiceChange` of which only the Service's key is read.
#[derive(prost::Message)]
struct ChangeOutline {
    #[prost(string, tag = 1)]
    service: String,
}

impl Crowd {
    /// All at once. Returns when all are served.
    pub async fn connect(proxies: &[Arc<Simulated>]) -> Result<Self> {
        let (tell, news) = mpsc::unbounded_channel();
        let backfill = watch::Sender::new(());
        let mut tasks = JoinSet::new();
        for (index, proxy) in proxies.iter().enumerate() {
            let proxy = proxy.clone();
            let tell = tell.clone();
            let backfill = backfill.subscribe();
            // Real proxies started at different times, so their reports are spread over the second.
            let phase = SECOND.mul_f64(index as f64 / proxies.len() as f64);
            tasks.spawn(async move {
                proxy.run(phase, &move |news| _ = tell.send((news, Instant::now())), backfill).await
            });
        }
        let mut crowd = Self { tasks, news, backfill };
        crowd.await_news(News::Served, proxies.len()).await?;
        Ok(crowd)
    }

    pub async fn disconnect(mut self) {
        self.tasks.shutdown().await;
    }

    /// Leaves the plane with what an hour of the same traffic would.
    pub async fn report_the_last_hour(&mut self) -> Result<()> {
        self.backfill.send_replace(());
        self.await_news(News::Backfilled, self.tasks.len()).await.map(drop)
    }

    /// When each of the `users` of a Service had its next change, earliest first.
    pub async fn await_change(&mut self, users: usize) -> Result<Vec<Instant>> {
        self.await_news(News::Changed, users).await
    }

    async fn await_news(&mut self, wanted: News, count: usize) -> Result<Vec<Instant>> {
        let mut times = Vec::new();
        while times.len() < count {
            tokio::select! {
                news = timeout(PATIENCE, self.news.recv()) => match news {
                    Ok(Some((news, at))) if news == wanted => times.push(at),
                    other => bail!("{} of {count} proxies were {wanted:?}, and then came {other:?}", times.len()),
                },
                Some(ended) = self.tasks.join_next() => match ended?.context("a proxy lost the plane")? {},
            }
        }
        Ok(times)
    }
}

impl Simulated {
    pub fn new(
        plane: &Running,
        keyring: Arc<Keyring>,
        pod: &Pod,
        callers: [&Pod; 2],
        called: [&Pod; 2],
        also_used: Option<&Pod>,
    ) -> Self {
        let trust_domain = plane.record.trust_domain.clone();
        let key = |direction: Direction, peer: &Pod, server: &Pod, port: u16| SeriesKey {
            direction: direction.into(),
            peer_pod_uid: peer.uid.clone(),
            peer_spiffe_id: format!(
                "spiffe://{trust_domain}/ns/{}/sa/{}",
                peer.namespace, peer.app
            ),
            service: service_of(server),
            port: port.into(),
            ..SeriesKey::default()
        };
        let keys = [
            callers.map(|peer| key(Direction::Inbound, peer, pod, PORT)),
            called.map(|peer| key(Direction::Outbound, peer, peer, 0)),
        ];
        let [_, b, c, d] = pod.address.octets();
        Self {
            keyring,
            trust_domain,
            source: [127, b, c, d].into(),
            keys: keys.concat(),
            last_sequence: 0.into(),
            in_use: called.into_iter().chain([pod]).chain(also_used).map(service_of).collect(),
            held: Mutex::default(),
        }
    }

    pub fn uses_service_of(&self, pod: &Pod) -> bool {
        self.in_use.contains(&service_of(pod))
    }

    async fn run(
        &self,
        phase: Duration,
        tell: &(impl Fn(News) + Sync),
        mut backfill: watch::Receiver<()>,
    ) -> Result<Infallible> {
        let (channel, mut updates) = loop {
            match self.discover().await {
                Ok(connected) => break connected,
                // In a crowd the plane drops handshakes that take long, and a real proxy tries again.
                Err(_) => sleep(SECOND / 2 + phase / 2).await,
            }
        };
        let (outbox, said) = mpsc::channel(4);
        let say = async |message| outbox.send(ReportRequest { message: Some(message) }).await;
        say(Say::Hello(Hello {
            version: VERSION.into(),
            instance: 1,
            capabilities: Capabilities::all().names(),
        }))
        .await?;
        let mut replies =
            ReportServiceClient::new(channel).report(ReceiverStream::new(said)).await?.into_inner();
        let report = self.report(0, 1);
        let mut awaited = Some((report.sequence, News::Served));
        let mut has_changes = false;
        let mut digests = Vec::new();
        say(Say::Counters(report)).await?;
        let mut ticks = interval_at(tokio::time::Instant::now() + SECOND + phase, SECOND);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
        let mut history = Vec::new();
        loop {
            tokio::select! {
                update = updates.message() => {
                    let update = update?.context("discovery ended")?;
                    for change in update.services {
                        has_changes |= self.in_use.contains(&ChangeOutline::decode(change)?.service);
                    }
                    digests.extend(update.digest);
                    if update.synced {
                        self.hold(std::mem::take(&mut digests));
                        if std::mem::take(&mut has_changes) {
                            tell(News::Changed);
                        }
                    }
                }
                reply = replies.message() => {
                    let Some(Reply::Acknowledged(sequence)) = reply?.context("the reports ended")?.message else { continue };
                    awaited.take_if(|(awaited, _)| *awaited == sequence).inspect(|(_, news)| tell(*news));
                    if let Some((age, seconds)) = history.pop() {
                        let report = self.report(age, seconds);
                        awaited = history.is_empty().then_some((report.sequence, News::Backfilled));
                        say(Say::Counters(report)).await?;
                    }
                }
                _ = ticks.tick(), if history.is_empty() => {
                    let mut report = self.report(0, 1);
                    report.needs_no_answer = !report.sequence.is_multiple_of(batch::REPORTS_PER_ANSWER);
                    say(Say::Counters(report)).await?;
                }
                Ok(()) = backfill.changed() => {
                    say(Say::Counters(self.report(0, 1))).await?;
                    history = last_hour();
                }
            }
        }
    }

    /// Returns once it has the whole catalog.
    async fn discover(&self) -> Result<(Channel, Streaming<Outline>)> {
        let channel = self.channel();
        let mut discovery = Grpc::new(channel.clone());
        discovery.ready().await?;
        let method = http::uri::PathAndQuery::from_static("/borough.v1.DiscoveryService/Watch");
        let key_hashes = self.in_use.iter().map(|key| key_hash(key)).collect();
        let held_digests = Vec::from_iter(self.held().values().cloned());
        let request = WatchRequest {
            capabilities: Capabilities::all().names(),
            has_view: !held_digests.is_empty(),
            held_digests,
            in_use: Some(ServicesInUse { key_hashes }),
        };
        let updates =
            discovery.server_streaming(Request::new(request), method, ProstCodec::default());
        let mut updates: Streaming<Outline> = updates.await?.into_inner();
        let mut kept = Vec::new();
        let mut digests = Vec::new();
        loop {
            let update = updates.message().await?.context("discovery ended")?;
            kept.extend(update.kept_digests);
            digests.extend(update.digest);
            if update.synced {
                self.held().retain(|_, digest| kept.contains(digest));
                self.hold(digests);
                return Ok((channel, updates));
            }
        }
    }

    fn held(&self) -> MutexGuard<'_, BTreeMap<String, Vec<u8>>> {
        self.held.lock().expect("nothing panics with the lock")
    }

    fn hold(&self, digests: Vec<NamespaceDigest>) {
        self.held().extend(digests.into_iter().map(|it| (it.namespace, it.digest)));
    }

    fn channel(&self) -> Channel {
        let source = self.source;
        channel::to_plane(&self.keyring, self.trust_domain.clone(), move || async move {
            let socket = TcpSocket::new_v4()?;
            socket.set_nodelay(true)?;
            socket.bind((source, 0).into())?;
            socket.connect((Ipv4Addr::LOCALHOST, ports::CONTROL).into()).await
        })
    }

    /// Of so many `seconds` of traffic, `age` seconds ago.
    fn report(&self, age: u64, seconds: u64) -> CounterReport {
        let requests = seconds * LATENCIES.iter().sum::<u64>();
        let series = self.keys.iter().map(|key| SeriesDelta {
            key: Some(key.clone()),
            successes: requests,
            latency: (FIRST_BUCKET..).zip(LATENCIES.map(|count| count * seconds)).collect(),
            latency_micros: requests * 3500,
            request_bytes: requests * 300,
            response_bytes: requests * 2000,
            connections_open: 4,
            ..SeriesDelta::default()
        });
        let sequence = self.last_sequence.fetch_add(1, Relaxed) + 1;
        CounterReport {
            sequence,
            age_millis: age * 1000,
            series: series.collect(),
            ..Default::default()
        }
    }
}

fn service_of(pod: &Pod) -> String {
    format!("{}/{}", pod.namespace, pod.app)
}

/// The age and the length of each stretch that the plane keeps apart.
fn last_hour() -> Vec<(u64, u64)> {
    let tiers = [(5..120, 5), (120..900, 60), (900..3600, 300)];
    tiers
        .into_iter()
        .flat_map(|(ages, width)| ages.step_by(width).map(move |age| (age, width as u64)))
        .collect()
}
