//! Sends a pod's TCP to its proxy. In the words of `nft`:
//!
//! ```text
//! table inet borough {
//!     chain outbound { type nat hook output priority -100
//!         meta l4proto tcp ip daddr 127.128.0.0/9 redirect to :7645
//!         meta l4proto tcp meta skuid != 7643 oif != lo redirect to :7645 }
//!     chain inbound { type nat hook prerouting priority -100
//!         meta l4proto tcp iif != lo th dport != { 7643, 7644 } socket exists redirect to :7646 }
//! }
//! ```
//!
//! A port with no socket is left to refuse, so a TCP probe of it fails. The numbers are those of
//! Linux's `nf_tables.h`.

use std::{io, net::IpAddr};

use borough_config::{pod::REDIRECT_EXEMPT_USER, ports};
use borough_takeover::marks;

const NETLINK_NETFILTER: i32 = 12;
const SUBSYSTEM: u16 = 10;
const BATCH_BEGIN: u16 = 16;
const BATCH_END: u16 = 17;
const NEW_TABLE: u16 = 0;
const DELETE_TABLE: u16 = 2;
const NEW_CHAIN: u16 = 3;
const NEW_RULE: u16 = 6;
const ACKNOWLEDGE: u16 = 4;
const CREATE_AND_APPEND: u16 = 0xc00;
const NESTED: u16 = 0x8000;

const TABLE: &str = "borough";
const INET: u8 = 1;
const IPV4: u8 = 2;
const IPV6: u8 = 10;
const TCP: u8 = 6;
const LOOPBACK_INDEX: u32 = 1;
const PRIORITY: i32 = -100;
const REGISTER: u32 = 1;

enum Hook {
    Prerouting = 0,
    Output = 3,
}

enum Meta {
    InputInterface = 4,
    OutputInterface = 5,
    SocketUser = 10,
    Family = 15,
    Transport = 16,
}

#[derive(Clone, Copy)]
enum Header {
    Network = 1,
    Transport = 2,
}

enum Is {
    Equal = 0,
    Not = 1,
    AtMost = 3,
    AtLeast = 5,
}

/// Replaces the table, all at once.
pub fn redirect() -> io::Result<()> {
    let tcp = || meta(Meta::Transport, Is::Equal, &[TCP]);
    let not_loopback = |interface| meta(interface, Is::Not, &LOOPBACK_INDEX.to_ne_bytes());
    let not_port = |port: u16| field(Header::Transport, 2, Is::Not, &port.to_be_bytes());
    let destination = |is, prefix: [u8; 2]| field(Header::Network, 16, is, &prefix);
    let of_names = [
        tcp(),
        meta(Meta::Family, Is::Equal, &[IPV4]),
        destination(Is::AtLeast, [127, 128]),
        destination(Is::AtMost, [127, 255]),
        redirect_to(ports::OUTBOUND),
    ];
    let of_app = meta(Meta::SocketUser, Is::Not, &REDIRECT_EXEMPT_USER.to_ne_bytes());
    let outbound =
        [tcp(), of_app, not_loopback(Meta::OutputInterface), redirect_to(ports::OUTBOUND)];
    // Loading anything of the socket ends the rule if there is none.
    let has_socket = expression("socket", &[number(1, 0), number(2, REGISTER)]);
    let inbound = [
        tcp(),
        not_loopback(Meta::InputInterface),
        not_port(ports::TUNNEL),
        not_port(ports::HEALTH),
        has_socket,
        redirect_to(ports::INBOUND),
    ];

    let bracket = |kind| super::message(kind, 0, &[0, 0, 0, SUBSYSTEM as u8]);
    let batch = [
        bracket(BATCH_BEGIN),
        command(NEW_TABLE, 0, &[]),
        command(DELETE_TABLE, 0, &[]),
        command(NEW_TABLE, 0, &[]),
        chain("outbound", Hook::Output),
        chain("inbound", Hook::Prerouting),
        rule("outbound", 0, &of_names),
        rule("outbound", 0, &outbound),
        // Errors come before this, the one acknowledgement.
        rule("inbound", ACKNOWLEDGE, &inbound),
        bracket(BATCH_END),
    ];
    // A pod may have no IPv6 at all.
    let _ = add_to_loopback(marks::unknown_caller(false));
    let added = add_to_loopback(marks::unknown_caller(true));
    added.and_then(|()| super::ask(NETLINK_NETFILTER, &batch.concat(), |_| ())).map_err(|error| {
        let needs = "NET_ADMIN, and a kernel with nftables' nat, redir and socket modules";
        io::Error::new(error.kind(), format!("cannot set nftables up: {error}; this needs {needs}"))
    })
}

/// The proxy dials the app from there, so that the app takes no caller for its own pod.
fn add_to_loopback(address: IpAddr) -> io::Result<()> {
    const NETLINK_ROUTE: i32 = 0;
    const NEW_ADDRESS: u16 = 20;
    const CREATE_OR_REPLACE: u16 = 0x500;
    const SCOPE_HOST: u8 = 254;
    const LOCAL_ADDRESS: u16 = 2;
    let (family, octets) = match address {
        IpAddr::V4(ip) => (IPV4, ip.octets().to_vec()),
        IpAddr::V6(ip) => (IPV6, ip.octets().to_vec()),
    };
    let head = [family, 8 * octets.len() as u8, 0, SCOPE_HOST];
    let body = [&head[..], &LOOPBACK_INDEX.to_ne_bytes(), &attribute(LOCAL_ADDRESS, &octets)];
    let request = super::message(NEW_ADDRESS, CREATE_OR_REPLACE | ACKNOWLEDGE, &body.concat());
    super::ask(NETLINK_ROUTE, &request, |_| ())
}

fn command(kind: u16, flags: u16, attributes: &[Vec<u8>]) -> Vec<u8> {
    let body = [vec![INET, 0, 0, 0], text(1, TABLE), attributes.concat()].concat();
    super::message(SUBSYSTEM << 8 | kind, flags, &body)
}

fn chain(name: &str, hook: Hook) -> Vec<u8> {
    let hook = nested(4, &[number(1, hook as u32), number(2, PRIORITY as u32)]);
    command(NEW_CHAIN, CREATE_AND_APPEND, &[text(3, name), hook, text(7, "nat")])
}

fn rule(chain: &str, flags: u16, expressions: &[Vec<u8>]) -> Vec<u8> {
    command(NEW_RULE, CREATE_AND_APPEND | flags, &[text(2, chain), nested(4, expressions)])
}

fn meta(key: Meta, is: Is, value: &[u8]) -> Vec<u8> {
    [expression("meta", &[number(1, REGISTER), number(2, key as u32)]), compare(is, value)].concat()
}

fn field(header: Header, offset: u32, is: Is, value: &[u8]) -> Vec<u8> {
    let load = [
        number(1, REGISTER),
        number(2, header as u32),
        number(3, offset),
        number(4, value.len() as u32),
    ];
    [expression("payload", &load), compare(is, value)].concat()
}

fn compare(is: Is, value: &[u8]) -> Vec<u8> {
    expression(
        "cmp",
        &[number(1, REGISTER), number(2, is as u32), nested(3, &[attribute(1, value)])],
    )
}

fn redirect_to(port: u16) -> Vec<u8> {
    const PORT_IS_GIVEN: u32 = 2;
    let load = expression(
        "immediate",
        &[number(1, REGISTER), nested(2, &[attribute(1, &port.to_be_bytes())])],
    );
    [load, expression("redir", &[number(1, REGISTER), number(3, PORT_IS_GIVEN)])].concat()
}

fn expression(name: &str, attributes: &[Vec<u8>]) -> Vec<u8> {
    nested(1, &[text(1, name), nested(2, attributes)])
}

fn nested(kind: u16, attributes: &[Vec<u8>]) -> Vec<u8> {
    attribute(NESTED | kind, &attributes.concat())
}

fn number(kind: u16, value: u32) -> Vec<u8> {
    attribute(kind, &value.to_be_bytes())
}

fn text(kind: u16, value: &str) -> Vec<u8> {
    attribute(kind, &[value.as_bytes(), &[0]].concat())
}

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let mut bytes = [&(4 + value.len() as u16).to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}
