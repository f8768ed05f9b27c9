//! What is known of the app's ports. The moved ones are kept in a file, for a proxy that restarts:
//! each line is a port, and then the codes of its [`Families`].

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    fs, io,
    net::{IpAddr, Ipv6Addr, SocketAddr},
    path::Path,
    time::Duration,
};

use borough_takeover::wire::Families;
use parking_lot::{Mutex, MutexGuard};
use tokio::time::Instant;

const FILE: &str = "ports";
const MAX_PORTS: usize = 1024;
const MAX_OWN_DIALS: usize = 8192;
/// From a bind to its `listen`. If that takes longer, the pod's address is held again once it has come.
const GRACE: Duration = Duration::from_secs(1);
/// After this, whatever comes to listen on loopback at a closed port is taken to be private.
const MEMORY: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(crate) struct Ports(Mutex<State>);

#[derive(Default)]
pub(super) struct State {
    /// Those that the app will not bind on all addresses.
    yielded: BTreeMap<u16, Moved>,
    /// In order, and `None` if they cannot be listed.
    pub(super) listeners: Option<Vec<SocketAddr>>,
    /// Those of them that stand in for the app.
    pub(super) held: BTreeSet<SocketAddr>,
    /// Where the proxy itself has connected in plaintext.
    pub(super) own_dials: HashSet<SocketAddr>,
    pub(super) trouble: String,
}

#[derive(Default, Clone)]
pub(super) struct Moved {
    /// Empty for a port that is only promised.
    families: BTreeSet<Families>,
    asked: Option<Instant>,
}

impl Ports {
    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock()
    }

    /// Where the app listens for calls that come to `address`, if that port was moved.
    pub(crate) fn moved_to(&self, port: u16, address: IpAddr) -> Option<IpAddr> {
        let state = self.state();
        let families = &state.yielded.get(&port)?.families;
        let own = families.get(&if address.is_ipv4() { Families::V4 } else { Families::V6 });
        own.or(families.get(&Families::Both)).map(|families| families.loopback())
    }

    /// Whether the proxy may listen at this port for a Service, though the app uses it.
    pub(crate) fn is_yielded(&self, port: u32) -> bool {
        u16::try_from(port).is_ok_and(|port| self.state().yielded.contains_key(&port))
    }

    /// The ports at which a dial of any loopback address reaches the app.
    pub(crate) fn wildcards(&self) -> Vec<u32> {
        let state = self.state();
        state
            .listeners
            .iter()
            .flatten()
            .filter(|it| it.ip().is_unspecified())
            .map(|it| it.port().into())
            .collect()
    }

    pub(crate) fn note_own_dial(&self, address: SocketAddr) {
        let dials = &mut self.state().own_dials;
        if dials.len() < MAX_OWN_DIALS {
            dials.insert(address);
        }
    }
}

impl State {
    pub(super) fn is_moved(&self, port: u16) -> bool {
        self.yielded.get(&port).is_some_and(|moved| !moved.families.is_empty())
    }

    pub(super) fn moved_ports(&self) -> impl Iterator<Item = u16> {
        self.yielded.keys().copied().filter(|port| self.is_moved(*port))
    }

    pub(super) fn promise(&mut self, port: u16) {
        if self.yielded.len() < MAX_PORTS && self.listeners.is_some() {
            self.yielded.entry(port).or_default();
        }
    }

    /// The launcher cannot keep its promises.
    pub(super) fn note_no_access(&mut self) {
        self.trouble = "the launcher may not read its app's memory, as with Yama's ptrace_scope 2 or a change of user".into();
        self.yielded.retain(|_, moved| !moved.families.is_empty());
    }

    /// Returns what was known of the port until now, or `None` if there are too many.
    pub(super) fn note_bind(&mut self, families: Families, port: u16) -> Option<Option<Moved>> {
        let before = self.yielded.get(&port).cloned();
        if before.is_none() && self.yielded.len() >= MAX_PORTS {
            self.yielded = BTreeMap::from_iter(
                self.yielded.clone().into_iter().filter(|(port, moved)| self.is_live(*port, moved)),
            );
        }
        let mut moved =
            before.clone().filter(|moved| self.is_live(port, moved)).unwrap_or_default();
        moved.families.insert(families);
        moved.asked = Some(Instant::now());
        (before.is_some() || self.yielded.len() < MAX_PORTS)
            .then(|| self.yielded.insert(port, moved))
    }

    pub(super) fn take_back(&mut self, port: u16, before: Option<Moved>) {
        self.yielded.remove(&port);
        self.yielded.extend(before.map(|moved| (port, moved)));
    }

    /// Whether something listens, of its own choice, where this bind would go. That bind would fail.
    pub(super) fn is_private(&self, families: Families, port: u16) -> bool {
        !self.is_moved(port)
            && self.is_listening(port, &Moved { families: [families].into(), asked: None })
    }

    /// Says whether there were any.
    pub(super) fn forget_closed(&mut self) -> bool {
        let is_closed = |(port, moved): &(&u16, &Moved)| {
            !moved.families.is_empty()
                && moved.asked.is_none_or(|asked| asked.elapsed() > MEMORY)
                && !self.is_listening(**port, moved)
        };
        let closed = Vec::from_iter(
            self.yielded.iter().filter(is_closed).map(|(port, _)| (*port, Moved::default())),
        );
        let is_any = !closed.is_empty();
        self.yielded.extend(closed);
        is_any
    }

    pub(super) fn forget_unless_listening(&mut self, port: u16) {
        if self.yielded.get(&port).is_some_and(|moved| !self.is_listening(port, moved)) {
            self.yielded.insert(port, Moved::default());
        }
    }

    /// The addresses at which the app would have been listening.
    pub(super) fn wanted_holds(&self, pod_ips: &[IpAddr]) -> BTreeSet<SocketAddr> {
        let mut wanted = BTreeSet::new();
        for (&port, Moved { families, .. }) in
            self.yielded.iter().filter(|(port, moved)| self.is_live(**port, moved))
        {
            let [v4, v6, both] =
                [Families::V4, Families::V6, Families::Both].map(|it| families.contains(&it));
            let served =
                pod_ips.iter().copied().filter(|ip| both || if ip.is_ipv4() { v4 } else { v6 });
            let localhost = (both && !v6).then_some(Ipv6Addr::LOCALHOST.into());
            wanted.extend(served.chain(localhost).map(|ip| SocketAddr::new(ip, port)));
        }
        wanted
    }

    fn is_live(&self, port: u16, moved: &Moved) -> bool {
        moved.asked.is_some_and(|asked| asked.elapsed() < GRACE) || self.is_listening(port, moved)
    }

    fn is_listening(&self, port: u16, moved: &Moved) -> bool {
        // A failure to list them is no reason to take a serving app off the network.
        let is_listed =
            |address| self.listeners.as_ref().is_none_or(|all| all.binary_search(&address).is_ok());
        moved.families.iter().any(|families| is_listed(SocketAddr::new(families.loopback(), port)))
    }

    pub(super) fn store(&self, state_dir: &Path) -> io::Result<()> {
        let line = |(port, moved): (&u16, &Moved)| {
            moved.families.iter().fold(port.to_string(), |line, it| format!("{line} {}", *it as u8))
                + "\n"
        };
        super::files::put(
            &state_dir.join(FILE),
            self.yielded.iter().map(line).collect::<String>().as_bytes(),
        )
    }

    pub(super) fn restore(&mut self, state_dir: &Path) -> io::Result<()> {
        let text = match fs::read_to_string(state_dir.join(FILE)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            text => text?,
        };
        let ports = text.lines().filter_map(|line| {
            let mut words = line.split(' ');
            let port = words.next()?.parse().ok()?;
            Some((
                port,
                Moved {
                    families: words
                        .filter_map(|code| Families::of_code(code.parse().ok()?))
                        .collect(),
                    asked: None,
                },
            ))
        });
        self.yielded = ports.collect();
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn the_proxy_holds_just_the_addresses_that_the_app_would_have_served() {
        let pod_ips = ["10.0.0.1", "fd00::1"].map(|ip| ip.parse().unwrap());
        for (binds, expected) in [
            (&[Families::V4][..], "[10.0.0.1:80]"),
            (&[Families::V6], "[[fd00::1]:80]"),
            (&[Families::V4, Families::V6], "[10.0.0.1:80, [fd00::1]:80]"),
            (&[Families::Both], "[10.0.0.1:80, [::1]:80, [fd00::1]:80]"),
        ] {
            let mut state = State { listeners: Some(Vec::new()), ..State::default() };
            binds.iter().for_each(|families| drop(state.note_bind(*families, 80)));
            assert_eq!(format!("{:?}", Vec::from_iter(state.wanted_holds(&pod_ips))), expected);
            tokio::time::advance(GRACE).await;
            assert!(state.wanted_holds(&pod_ips).is_empty(), "it never listened");
            assert!(!state.forget_closed());
            tokio::time::advance(MEMORY).await;
            assert!(state.forget_closed() && !state.is_moved(80));
        }
    }

    #[tokio::test(start_paused = true)]
    async fn past_the_limit_a_bind_is_refused_until_others_have_closed() {
        let mut state = State { listeners: Some(Vec::new()), ..State::default() };
        assert_eq!(
            (1..2000).filter_map(|port| state.note_bind(Families::V4, port)).count(),
            MAX_PORTS
        );
        tokio::time::advance(GRACE).await;
        assert!(state.note_bind(Families::V4, 3000).is_some());
    }
}
