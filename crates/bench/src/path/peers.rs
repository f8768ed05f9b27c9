//! HAProxy and nginx as the two proxies, and the apps behind them.
//!
//! Each is one process with one thread, logs no request, verifies the other's certificate over TLS 1.3
//! with Borough's cipher, may resume sessions, and keeps connections wherever it can.

use std::{fs, net::Ipv4Addr};

use anyhow::Result;

use super::{
    BULK_PORT, GRPC_PORT, HTTP1_PORT, HTTP2_PORT, Pair,
    client::BODY,
    grpc,
    network::{CLIENT, SERVER, Side},
    routes::ECHO_PATH,
};
use crate::{bench::Bench, figures, process::Daemon};

const ENTRANCE: Ipv4Addr = Ipv4Addr::LOCALHOST;
/// The server's proxy listens this far above each port of the app.
const TLS_OFFSET: u16 = 1000;
const CIPHER: &str = "TLS_AES_128_GCM_SHA256";
const KEEP_ALIVE: &str = "keepalive_requests 1000000000; keepalive_timeout 300s;";

#[derive(Clone, Copy, PartialEq)]
pub enum Peer {
    HaproxyTcp,
    HaproxyHttp,
    HaproxyH2,
    NginxStream,
    NginxHttp,
}

impl Peer {
    pub const ALL: [Self; 5] =
        [Self::HaproxyTcp, Self::HaproxyHttp, Self::HaproxyH2, Self::NginxStream, Self::NginxHttp];

    pub fn name(self) -> &'static str {
        match self {
            Self::HaproxyTcp => figures::HAPROXY_TCP,
            Self::HaproxyHttp => figures::HAPROXY_HTTP,
            Self::HaproxyH2 => figures::HAPROXY_H2,
            Self::NginxStream => figures::NGINX_STREAM,
            Self::NginxHttp => figures::NGINX_HTTP,
        }
    }

    pub async fn start(self, bench: &Bench) -> Result<Pair> {
        let ports: &[u16] = match self {
            Self::HaproxyTcp | Self::NginxStream => &[HTTP1_PORT, HTTP2_PORT, GRPC_PORT, BULK_PORT],
            Self::HaproxyH2 => &[HTTP1_PORT, HTTP2_PORT, GRPC_PORT],
            Self::HaproxyHttp | Self::NginxHttp => &[HTTP1_PORT],
        };
        let start = |side: Side| {
            let hops = ports.iter().map(|&port| Hop::new(&[CLIENT, SERVER], side, port));
            match self {
                Self::NginxStream => {
                    let module =
                        bench.options.peers.join("usr/lib/nginx/modules/ngx_stream_module.so");
                    let servers: String = hops.map(nginx_stream).collect();
                    let config =
                        format!("load_module {}; {NGINX} stream {{ {servers} }}", module.display());
                    nginx(bench, side, side.name, &config)
                }
                Self::NginxHttp => {
                    nginx(bench, side, side.name, &nginx_serving(hops.map(nginx_http).collect()))
                }
                _ => {
                    let config = hops
                        .fold(self.haproxy_head(), |all, hop| all + &self.haproxy_listener(hop));
                    launch(bench, side, side.name, "haproxy -db -f", &config)
                }
            }
        };
        let proxies = [start(CLIENT)?, start(SERVER)?];
        CLIENT.await_listener(HTTP1_PORT).await?;
        SERVER.await_listener(HTTP1_PORT + TLS_OFFSET).await?;
        let carries_http2 = ports.contains(&HTTP2_PORT);
        let carries_tcp = ports.contains(&BULK_PORT);
        Ok(Pair {
            name: self.name(),
            proxies,
            entrance: ENTRANCE.into(),
            carries_http2,
            carries_tcp,
        })
    }

    /// An HAProxy on each host, with mutual TLS from each to the next. As with gateways, only the first and
    /// the last read HTTP.
    pub async fn start_chain(self, bench: &Bench, hosts: &[Side]) -> Result<Vec<Daemon>> {
        let mut proxies = Vec::new();
        for &host in hosts {
            let hop = Hop::new(hosts, host, HTTP1_PORT);
            let port = if hop.is_client { HTTP1_PORT } else { HTTP1_PORT + TLS_OFFSET };
            let config = self.haproxy_head() + &self.haproxy_listener(hop);
            proxies.push(launch(
                bench,
                host,
                &format!("haproxy-{}", host.name),
                "haproxy -db -f",
                &config,
            )?);
            host.await_listener(port).await?;
        }
        Ok(proxies)
    }

    fn haproxy_head(self) -> String {
        let buffer = if self == Self::HaproxyTcp { "tune.bufsize 65536" } else { "" };
        format!(
            "global
  nbthread 1
  maxconn 2000
  {buffer}
  ssl-default-bind-options ssl-min-ver TLSv1.3
  ssl-default-bind-ciphersuites {CIPHER}
  ssl-default-server-options ssl-min-ver TLSv1.3
  ssl-default-server-ciphersuites {CIPHER}
defaults
  timeout connect 5s
  timeout client 300s
  timeout server 300s
"
        )
    }

    fn haproxy_listener(self, Hop { port, from, to, is_client, is_server }: Hop) -> String {
        let reads_http = self != Self::HaproxyTcp && (is_client || is_server);
        let mode = if reads_http { "http\n  http-reuse always" } else { "tcp" };
        let alpn = if self == Self::HaproxyH2 { "alpn h2" } else { "" };
        let tls = format!("ssl crt pki/peer.pem ca-file pki/ca.crt verify required {alpn}");
        let plain = if reads_http && port != HTTP1_PORT { "proto h2" } else { "" };
        let bind = if is_client { plain } else { &tls };
        let server = if is_server { plain } else { &format!("{tls} verifyhost peer") };
        format!(
            "listen port{port}\n  mode {mode}\n  bind {from} {bind}\n  server next {to} {server}\n"
        )
    }
}

/// One port of the app, at one proxy.
struct Hop {
    port: u16,
    from: String,
    to: String,
    /// It is the first of its chain.
    is_client: bool,
    /// It is the last.
    is_server: bool,
}

impl Hop {
    fn new(chain: &[Side], side: Side, port: u16) -> Self {
        let tls_port_of = |side: Side| format!("{}:{}", side.address, port + TLS_OFFSET);
        let is_client = chain.first() == Some(&side);
        let next = chain.iter().copied().skip_while(|other| *other != side).nth(1);
        Self {
            port,
            from: if is_client { format!("{ENTRANCE}:{port}") } else { tls_port_of(side) },
            to: next.map_or_else(|| format!("{}:{port}", side.address), tls_port_of),
            is_client,
            is_server: next.is_none(),
        }
    }

    fn nginx_listener(&self) -> String {
        let from = &self.from;
        let own = |it| {
            format!(
                "{it}_certificate pki/peer.crt; {it}_certificate_key pki/peer.key; {it}_protocols TLSv1.3;
                 {it}_conf_command Ciphersuites {CIPHER};"
            )
        };
        match self.is_client {
            true => format!(
                "listen {from} backlog=4096; {} proxy_ssl_trusted_certificate pki/ca.crt; proxy_ssl_verify on;
                 proxy_ssl_name peer;",
                own("proxy_ssl")
            ),
            false => format!(
                "listen {from} ssl backlog=4096; {} ssl_client_certificate pki/ca.crt; ssl_verify_client on;",
                own("ssl")
            ),
        }
    }
}

/// nginx for HTTP/1 and HTTP/2, nghttpd for gRPC, and iperf3.
pub async fn start_apps(bench: &Bench) -> Result<[Daemon; 3]> {
    let address = SERVER.address;
    let server = format!(
        "server {{ listen {address}:{HTTP1_PORT} backlog=4096; listen {address}:{HTTP2_PORT} http2;
           location / {{ return 200 '{BODY}'; }}
           location = {ECHO_PATH} {{ return 200 '$http_borough_client_id $http_x_mark'; }} }}"
    );
    let site = nginx(bench, SERVER, "app", &nginx_serving(server))?;
    SERVER.await_listener(HTTP1_PORT).await?;
    Ok([site, grpc::start_server(bench).await?, start_bulk_sink(bench, SERVER).await?])
}

/// nginx, with one answer to every request in HTTP/1.
pub async fn start_site(bench: &Bench, side: Side, answer: &str) -> Result<Daemon> {
    let server =
        format!("server {{ listen {}:{HTTP1_PORT}; return 200 '{answer}'; }}", side.address);
    let site = nginx(bench, side, &format!("app-{}", side.name), &nginx_serving(server))?;
    side.await_listener(HTTP1_PORT).await?;
    Ok(site)
}

pub async fn start_bulk_sink(bench: &Bench, side: Side) -> Result<Daemon> {
    let iperf = side.command(&format!("iperf3 -s -B {} -p {BULK_PORT}", side.address));
    let log = bench.options.state.join(format!("log/iperf3-{}.log", side.name));
    let sink = Daemon::start(iperf, &log)?;
    side.await_listener(BULK_PORT).await?;
    Ok(sink)
}

const NGINX: &str =
    "daemon off; master_process off; error_log stderr warn; events { worker_connections 2560; }";

fn nginx_serving(servers: String) -> String {
    let folders = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|kind| format!("{kind}_temp_path /run/{kind};"));
    format!("{NGINX} http {{ access_log off; {KEEP_ALIVE} {} {servers} }}", folders.concat())
}

fn nginx_stream(hop: Hop) -> String {
    let tls = if hop.is_client { "on" } else { "off" };
    let buffer = if hop.port == BULK_PORT { "proxy_buffer_size 64k;" } else { "" };
    format!(
        "server {{ {} proxy_ssl {tls}; {buffer} proxy_pass {}; }}",
        hop.nginx_listener(),
        hop.to
    )
}

fn nginx_http(hop: Hop) -> String {
    let scheme = if hop.is_client { "https" } else { "http" };
    format!(
        "upstream next {{ server {}; keepalive 128; {KEEP_ALIVE} }}
         server {{ {} location / {{ proxy_http_version 1.1; proxy_set_header Connection ''; proxy_pass {scheme}://next; }} }}",
        hop.to,
        hop.nginx_listener()
    )
}

fn nginx(bench: &Bench, side: Side, name: &str, config: &str) -> Result<Daemon> {
    launch(bench, side, name, "nginx -e stderr -c", &format!("{config} pid /run/{name}.pid;"))
}

fn launch(bench: &Bench, side: Side, name: &str, words: &str, config: &str) -> Result<Daemon> {
    let state = &bench.options.state;
    let mut command = side.command(words);
    let file = state.join(format!("{name}.conf"));
    fs::write(&file, config)?;
    command.arg(file).current_dir(state);
    Daemon::start(command, &state.join(format!("log/{name}.log")))
}
