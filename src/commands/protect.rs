//! `borough protect`.

use anyhow::{Result, ensure};
use borough_admin::protect::{Protected, create_copies};
use borough_cluster::kubernetes::KubeAdmin;
use serde_json::json;

use crate::{output, scope::Scope};

pub async fn run(scope: &Scope) -> Result<()> {
    let (login, namespace, plane) = scope.online_at_home().await?;
    ensure!(
        namespace == plane.namespace,
        "the plane {plane} is installed in {}, not in {namespace}",
        plane.namespace
    );
    let admin = KubeAdmin::new(&login, plane.clone());
    let Protected { created, existing } = create_copies(&admin, &plane).await?;
    let report = json!({"plane": plane.to_string(), "created": created, "existing": existing});
    output::report(scope.output, report, || {
        if created.is_empty() {
            format!("Plane {plane} has all the objects for its copies.")
        } else {
            format!("Created {}. Plane {plane} fills them.", created.join(", "))
        }
    })
}
