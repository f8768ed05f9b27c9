//! Authentication for a dashboard on someone's own machine: a link that works once, and then a cookie.
//!
//! A browser sends a host's cookies to all of its ports, which other users of the machine can
//! listen on. So the dashboard lies under a random path, and the cookie is for that path alone.

use std::{
    io,
    sync::atomic::{AtomicBool, Ordering},
};

use borough_api::{Client, fleet::Fleet};
use borough_config::PlaneRef;
use http::{HeaderMap, HeaderValue, StatusCode, header};
use ring::rand::{SecureRandom, SystemRandom};
use subtle::ConstantTimeEq;

use crate::{
    problem::Problem,
    reply::{self, Reply},
    rounds::Rounds,
    visitor::Visitor,
};

const COOKIE: &str = "borough-session";
/// The page that the link leads to, with its key as the query.
pub const LINK_PAGE: &str = "open";

pub struct Local {
    /// `None` if there is only the fleet.
    client: Option<Client>,
    fleet: Option<Rounds>,
    folder: Secret,
    key: Secret,
    session: Secret,
    set_cookie: HeaderValue,
    redeemed: AtomicBool,
}

struct Secret(String);

impl Local {
    pub fn new(client: Option<Client>, fleet: Option<Fleet>) -> io::Result<Self> {
        let folder = Secret::new()?;
        let key = Secret::new()?;
        let session = Secret::new()?;
        let cookie =
            format!("{COOKIE}={}; Path=/{}/; HttpOnly; SameSite=Strict", session.0, folder.0);
        let set_cookie = cookie.try_into().map_err(io::Error::other)?;
        let fleet = fleet.map(Rounds::new);
        Ok(Self {
            client,
            fleet,
            folder,
            key,
            session,
            set_cookie,
            redeemed: AtomicBool::new(false),
        })
    }

    pub fn link(&self) -> String {
        format!("/{}/{LINK_PAGE}?{}", self.folder.0, self.key.0)
    }

    /// What follows the random part of `path`.
    pub fn page_of<'a>(&self, path: &'a str) -> Option<&'a str> {
        let (folder, page) = path.strip_prefix('/')?.split_once('/')?;
        self.folder.is(folder).then_some(page)
    }

    pub fn redeem(&self, key: &str, headers: &HeaderMap) -> Result<Reply, Problem> {
        let is_first = self.key.is(key) && !self.redeemed.swap(true, Ordering::SeqCst);
        if !is_first {
            self.check_cookie(headers)?;
        }
        let mut reply = reply::text(StatusCode::SEE_OTHER, "Opening the dashboard.");
        reply.headers_mut().insert(header::LOCATION, HeaderValue::from_static("./"));
        reply.headers_mut().insert(header::SET_COOKIE, self.set_cookie.clone());
        Ok(reply)
    }

    pub fn has_fleet(&self) -> bool {
        self.fleet.is_some()
    }

    pub fn own_plane(&self) -> Option<&PlaneRef> {
        self.client.as_ref().map(Client::plane)
    }

    pub fn admit_to_fleet(&self, headers: &HeaderMap) -> Result<&Rounds, Problem> {
        self.check_cookie(headers)?;
        self.fleet.as_ref().ok_or_else(Problem::no_fleet)
    }

    /// To the dashboard's own plane, or to the listed one whose pages are in `folder`.
    pub async fn admit(
        &self,
        headers: &HeaderMap,
        folder: Option<&str>,
    ) -> Result<Visitor, Problem> {
        let (context, client) = match folder {
            Some(folder) => {
                let (entry, client) = self.admit_to_fleet(headers)?.open(folder).await?;
                (Some(entry.context), client)
            }
            None => {
                self.check_cookie(headers)?;
                (None, self.client.clone().ok_or_else(Problem::no_page)?)
            }
        };
        Ok(Visitor { client, context, key: Vec::new() })
    }

    fn check_cookie(&self, headers: &HeaderMap) -> Result<(), Problem> {
        let lines = headers.get_all(header::COOKIE).iter();
        // Another program's cookie need not be ASCII.
        let lines: Vec<_> = lines.map(|line| String::from_utf8_lossy(line.as_bytes())).collect();
        let mut cookies = lines
            .iter()
            .flat_map(|line| line.split(';'))
            .filter_map(|cookie| cookie.trim().split_once('='));
        if cookies.any(|(name, value)| name == COOKIE && self.session.is(value)) {
            return Ok(());
        }
        Err(Problem::new(
            StatusCode::UNAUTHORIZED,
            "This dashboard is locked",
            "Its link works once, and it answers only the browser that opened it. For a new link, run: borough dashboard",
        ))
    }
}

impl Secret {
    fn new() -> io::Result<Self> {
        let mut bytes = [0; 16];
        SystemRandom::new()
            .fill(&mut bytes)
            .map_err(|_| io::Error::other("the system gives no random numbers"))?;
        Ok(Self(data_encoding::BASE32_DNSSEC.encode(&bytes)))
    }

    fn is(&self, guess: &str) -> bool {
        self.0.as_bytes().ct_eq(guess.as_bytes()).into()
    }
}
