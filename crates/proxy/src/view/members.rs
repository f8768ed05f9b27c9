//! Which addresses are the members'. A call to any other leaves the mesh.

use std::{collections::HashSet, net::IpAddr};

use super::View;

impl View {
    /// Whether a member's Service has this address, or a pod that the plane has told of.
    pub(crate) fn is_of_member(&self, address: IpAddr) -> bool {
        self.holders().contains_key(&address) || self.plain_pods().contains(&address)
    }

    /// A Service with no selector can list any address, and must not thereby exempt it from every
    /// member's Egress. Such an endpoint has its address in place of a pod's UID. Nor may a pod on its
    /// node's network exempt that node, with its kubelet and every NodePort.
    fn plain_pods(&self) -> &HashSet<IpAddr> {
        self.plain_pods.get_or_init(|| {
            let own = self.catalog.0.values().filter(|service| !service.spec.imported);
            own.flat_map(|service| service.endpoints.values())
                .filter(|endpoint| endpoint.spiffe_id.is_empty())
                .filter(|endpoint| {
                    endpoint.pod_uid != endpoint.address && !endpoint.on_host_network
                })
                .flat_map(|endpoint| [&endpoint.address, &endpoint.other_address])
                .filter_map(|address| address.parse().ok())
                .collect()
        })
    }
}
