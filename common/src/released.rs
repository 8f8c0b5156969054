//! What the first release made public and nothing here uses, for programs that were written against it.

use holdfast_proto::wire::Body;

use crate::connection::{Error, Sender};
use crate::mux::{Label, Packing};

impl Sender {
    #[deprecated = "a `Stream` knows whether its frames repeat"]
    pub async fn send_repeating(&self, stream: u64, body: Body, repeats: bool) -> Result<(), Error> {
        let relabel = |mut label: Label| {
            label.packing = if repeats { Packing::Repeated } else { label.packing };
            label
        };
        self.send_labelled(stream, body, relabel).await.map(drop)
    }
}
