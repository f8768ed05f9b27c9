//! Reads the pod's real `resolv.conf`, and writes the one that the app sees.

use std::{fs, io, net::IpAddr, time::Duration};

use borough_config::pod::RESOLV_CONF_FILE;

use crate::config::Config;

#[derive(Debug, PartialEq)]
pub(super) struct Resolv {
    pub(super) nameservers: Vec<IpAddr>,
    pub(super) cluster_domain: String,
    pub(super) search: Vec<String>,
    /// How long a resolver waits for an answer, over all its attempts.
    pub(super) patience: Duration,
}

impl Resolv {
    /// Leaves the app's copy in the state folder.
    pub(super) fn take_over(config: &Config) -> io::Result<Self> {
        let unusable = |cause: String| {
            io::Error::other(format!("cannot use {}: {cause}", config.resolv_conf.display()))
        };
        let real =
            fs::read_to_string(&config.resolv_conf).map_err(|error| unusable(error.to_string()))?;
        let resolv = Self::parse(&real).map_err(|cause| unusable(cause.to_owned()))?;

        let path = config.state_dir.join(RESOLV_CONF_FILE);
        let ours = redirected(&real, config.dns_address.ip());
        // After a restart the app has this very file mounted, and must not see it empty.
        if fs::read_to_string(&path).ok().as_ref() != Some(&ours) {
            fs::write(&path, ours).map_err(|error| {
                io::Error::other(format!("cannot write {}: {error}", path.display()))
            })?;
        }
        Ok(resolv)
    }

    pub(super) fn parse(text: &str) -> Result<Self, &'static str> {
        // Resolvers skip the options that they do not know, and so does this.
        let (config, _) = resolv_conf::Config::parse_with_errors(text.as_bytes());
        let nameservers: Vec<IpAddr> = config.nameservers.iter().map(Into::into).collect();
        if nameservers.is_empty() {
            return Err("it names no server");
        }
        let search: Vec<_> =
            config.get_last_search_or_domain().map(|domain| domain.trim_end_matches('.')).collect();
        // The kubelet writes `<namespace>.svc.<domain> svc.<domain> <domain>`.
        let is_kubelets =
            |pair: &&[&str]| pair[0].split_once('.').is_some_and(|(_, parent)| parent == pair[1]);
        let cluster_domain =
            search.windows(2).filter(is_kubelets).find_map(|pair| pair[1].strip_prefix("svc."));
        let cluster_domain = cluster_domain
            .ok_or("it has no cluster search path; give the pod `dnsPolicy: ClusterFirst`")?;
        Ok(Self {
            nameservers,
            cluster_domain: cluster_domain.to_ascii_lowercase(),
            search: search.iter().map(ToString::to_string).collect(),
            patience: Duration::from_secs(u64::from(config.timeout) * u64::from(config.attempts)),
        })
    }
}

pub(super) fn redirected(real: &str, proxy: IpAddr) -> String {
    let kept = real.lines().filter(|line| line.split_whitespace().next() != Some("nameserver"));
    kept.fold(format!("nameserver {proxy}\n"), |text, line| text + line + "\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cluster_domain_comes_from_the_search_path() {
        for (search, domain) in [
            ("shop.svc.cluster.local svc.cluster.local cluster.local", "cluster.local"),
            ("shop.svc.K8s.Example. svc.K8s.Example. K8s.Example. svc.corp", "k8s.example"),
            ("svc.svc.mesh svc.mesh mesh", "mesh"),
        ] {
            let text = format!("search {search}\nnameserver 10.96.0.10\noptions ndots:5 novel\n");
            assert_eq!(Resolv::parse(&text).unwrap().cluster_domain, domain);
        }
    }

    #[test]
    fn a_pod_outside_the_clusters_dns_is_told_what_to_change() {
        assert!(
            Resolv::parse("nameserver 10.0.0.1\nsearch corp\n").unwrap_err().contains("dnsPolicy")
        );
        assert!(Resolv::parse("search a.svc.b svc.b\n").unwrap_err().contains("no server"));
    }

    #[test]
    fn the_apps_copy_differs_in_its_servers_only() {
        let real = "search a b\nnameserver 10.0.0.1\nnameserver 10.0.0.2\noptions ndots:5";
        assert_eq!(
            redirected(real, [127, 0, 0, 53].into()),
            "nameserver 127.0.0.53\nsearch a b\noptions ndots:5\n"
        );
    }
}
