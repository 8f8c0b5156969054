//! The holder's end of a stream.

use bytes::Bytes;
use holdfast_proto::wire::{Body, Data, Failure, MAX_DATA};

use super::sender::{Receipt, Sender};
use crate::mux::{End, Mux, Numbers, StreamHandle};

/// An open stream, as its holder uses it. Dropping it ends the stream, and tells the peer unless the stream is over
/// already.
pub struct Stream {
    sender: Sender,
    held: StreamHandle,
}

impl Stream {
    /// Takes charge of a stream that the mux has admitted.
    pub(super) fn new(sender: Sender, held: StreamHandle) -> Self {
        Self { sender, held }
    }

    /// Takes a place for a stream, or says why there is none. Nothing has left until `first` is sent on it.
    pub fn open(sender: &Sender, numbers: &Numbers, first: &Body) -> Result<Self, Failure> {
        Ok(Self::new(sender.clone(), sender.with_mux(|mux| mux.open(numbers, first))?))
    }

    /// Gives the stream's number.
    pub fn number(&self) -> u64 {
        self.held.stream
    }

    /// Sends a frame, and gives its size on the link. It waits for credit, and then until the frame has left.
    pub async fn send(&self, body: Body) -> Result<usize, End> {
        self.has_credit(&body).await?;
        self.sender.send(self.number(), body).await.map_err(|_| End::Lost)
    }

    /// Sends bytes as Data, in the pieces that there is credit for.
    pub async fn send_all(&self, mut bytes: Bytes) -> Result<(), End> {
        while !bytes.is_empty() {
            let length = self.credit().await?.min(MAX_DATA).min(bytes.len());
            self.send(Body::Data(Data { bytes: bytes.split_to(length), last: false })).await?;
        }
        Ok(())
    }

    /// Makes the connection's next frames leave in one packet. See [`Sender::gather`].
    pub fn gather(&self) {
        self.sender.gather();
    }

    /// Resolves once a frame like `body` has credit.
    pub async fn has_credit(&self, body: &Body) -> Result<(), End> {
        self.wait(|mux, stream| mux.may_send(stream, body).map(|may| may.then_some(())).transpose()).await
    }

    /// Waits until some Data may be sent, and gives how many bytes.
    pub async fn credit(&self) -> Result<usize, End> {
        self.wait(|mux, stream| Some(mux.credit(stream)).filter(|credit| *credit != Ok(0))).await
    }

    /// Waits for the next frame that is not Data. Safe to cancel.
    pub async fn message(&self) -> Result<Box<Body>, End> {
        self.wait(|mux, stream| mux.read_message(stream).transpose()).await
    }

    /// Waits for the next piece of Data. Asking for it gives the peer credit for the ones before. Safe to cancel.
    pub async fn data(&self) -> Result<Data, End> {
        self.wait(|mux, stream| mux.read_data(stream).transpose()).await
    }

    /// Resolves if the stream is cut short, by the peer or by the end of the connection.
    pub async fn broken(&self) -> End {
        self.wait(|mux, stream| mux.end_of(stream).filter(|end| **end != End::Finished).cloned()).await
    }

    /// Ends a stream that the peer has opened.
    pub fn reject(&self, why: Failure) {
        self.sender.with_mux(|mux| mux.release(self.held.stream, || why));
    }

    async fn wait<T>(&self, mut look: impl FnMut(&mut Mux<Receipt>, u64) -> Option<T>) -> T {
        loop {
            // Before the look, so that no news is missed.
            let news = self.held.news.notified();
            if let Some(found) = self.sender.with_mux(|mux| look(mux, self.held.stream)) {
                return found;
            }
            news.await;
        }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let why = || Failure::outcome_unknown("the other side has given up on it");
        self.sender.with_mux(|mux| mux.release(self.held.stream, why));
    }
}
