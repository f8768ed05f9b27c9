//! Takes in what one proxy says, on its own connection or as another replica passes it on.

use borough_api::v1::{CaptureReport, Hello, report_request::Message as Said};
use borough_config::{Capabilities, PodUid};

use super::{
    Telemetry,
    store::{Session, Speaker},
};
use crate::{ca::Voice, directory::Directory, status::Exposure};

/// The proxy counts as connected until this is dropped.
pub(crate) struct Hearing<'a> {
    telemetry: &'a Telemetry,
    pod: PodUid,
    session: Session<'a>,
    voice: Voice<'a>,
}

impl Telemetry {
    pub(crate) fn hear(&self, speaker: Speaker, hello: &Hello) -> Hearing<'_> {
        let capabilities = Capabilities::of_proxy(&hello.capabilities);
        self.plane
            .board
            .send_if_modified(|board| board.set_capabilities(&speaker.pod, capabilities));
        let (pod, voice) = (speaker.pod.clone(), self.plane.ca.words.voice(&speaker.pod));
        Hearing { telemetry: self, pod, session: self.store.connect(speaker, hello), voice }
    }
}

impl Hearing<'_> {
    pub(crate) fn is_superseded(&self) -> bool {
        self.session.is_superseded()
    }

    /// Returns the sequence number to acknowledge, if there is one.
    pub(crate) fn take(&self, said: Said, directory: &Directory) -> Option<u64> {
        match said {
            Said::Counters(report) => {
                self.session.record(&report, directory, self.telemetry.store.now());
                return (!report.needs_no_answer).then_some(report.sequence);
            }
            Said::Tap(batch) => {
                self.telemetry.taps.deliver(directory.pod(&self.pod)?, batch, directory)
            }
            Said::Capture(capture) => self.take_capture(capture),
            Said::Trust(trust) => self.voice.say(&trust),
            Said::Hello(_) => {}
        }
        None
    }

    fn take_capture(&self, capture: CaptureReport) {
        // A proxy that has just started reports no coverage, and that closes no port.
        let Some(coverage) = self.session.set_capture(capture) else { return };
        if !self.is_superseded() {
            let board = &self.telemetry.plane.board;
            board.send_if_modified(|board| board.set_exposure(&self.pod, Exposure::of(&coverage)));
        }
    }
}
