//! What `borough protect` does: it creates the objects in which a plane keeps its copies.

use anyhow::Result;
use borough_cluster::CaAdmin;
use borough_config::PlaneRef;

use crate::live::title_of;

/// Each object as `KIND/NAME`.
#[derive(Default)]
pub struct Protected {
    pub created: Vec<String>,
    pub existing: Vec<String>,
}

/// It reads nothing, and changes nothing that exists, so the right to create is all that it needs.
pub async fn create_copies(admin: &dyn CaAdmin, plane: &PlaneRef) -> Result<Protected> {
    let mut protected = Protected::default();
    for object in borough_manifest::copies(plane) {
        if admin.create(&object).await? {
            protected.created.push(title_of(&object));
        } else {
            protected.existing.push(title_of(&object));
        }
    }
    Ok(protected)
}
