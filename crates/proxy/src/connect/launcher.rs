//! Answers the launcher of a session's program, which asks only about dials of stand-in addresses.

use std::{io, path::Path, sync::Arc, time::Duration};

use borough_config::pod::SOCKET_FILE;
use borough_takeover::channel::{Answer, Question};
use parking_lot::Mutex;
use tokio::net::{UnixListener, UnixStream};

use super::names::Names;
use crate::{
    outbound::Outbound,
    takeover::{dials, hear, say},
};

/// After a failure to accept, as when there are no descriptors left.
const PAUSE: Duration = Duration::from_millis(250);

pub(super) fn bind(folder: &Path) -> io::Result<UnixListener> {
    let path = folder.join(SOCKET_FILE);
    UnixListener::bind(&path).map_err(|error| {
        io::Error::new(error.kind(), format!("cannot listen on {}: {error}", path.display()))
    })
}

pub(super) async fn serve(socket: UnixListener, names: Arc<Mutex<Names>>, outbound: Arc<Outbound>) {
    loop {
        match socket.accept().await {
            Ok((launcher, _)) => {
                tokio::spawn(answer(launcher, names.clone(), outbound.clone()));
            }
            Err(_) => tokio::time::sleep(PAUSE).await,
        }
    }
}

async fn answer(
    mut launcher: UnixStream,
    names: Arc<Mutex<Names>>,
    outbound: Arc<Outbound>,
) -> io::Result<()> {
    let (Question::Dial(address) | Question::DialFrom { address, .. }) =
        hear(&mut launcher).await?
    else {
        return say(&mut launcher, Answer::Done).await;
    };
    let destination = names.lock().by_address(address);
    match destination {
        Some(destination) => dials::carry(launcher, address, destination, &outbound).await,
        None => say(&mut launcher, Answer::Outside).await,
    }
}
