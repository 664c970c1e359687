//! Registration: the device keeps the table of keys, and each engine has a copy.

use weft_verbs::{Pd, Region, Stag, WindowKind};

use super::state::{Control, Device};
use crate::Result;

impl Device {
    /// Gives a region a key.
    pub fn register(&self, region: Region) -> Result<Stag> {
        let control = &mut *self.control();
        self.reserve_key()?;
        let stag = control.keys.register(region, || control.random.number())?;
        Ok(self.mirror(control, stag))
    }

    /// Once this returns, no engine touches the key's earlier memory.
    pub fn reregister(&self, stag: Stag, region: Region) -> Result<()> {
        self.answer_doorbells();

        let control = &mut *self.control();
        control.keys.replace(stag, region)?;
        self.mirror(control, stag);
        Ok(())
    }

    /// Gives a key to a window that is not yet bound.
    pub fn allocate_window(&self, pd: Pd, kind: WindowKind) -> Result<Stag> {
        let control = &mut *self.control();
        self.reserve_key()?;
        let stag = control.keys.allocate_window(pd, kind, || control.random.number())?;
        Ok(self.mirror(control, stag))
    }

    /// Ends a region or a window. Once this returns, no engine touches its memory.
    pub fn remove_key(&self, stag: Stag) -> Result<()> {
        self.answer_doorbells();

        let control = &mut *self.control();
        control.keys.remove(stag)?;
        self.mirror(control, stag);
        Ok(())
    }

    /// Makes room in each engine's copy first, so that a key is known to all or to none.
    fn reserve_key(&self) -> Result<()> {
        let mut result = Ok(());
        self.each_carrier(|carrier| result = result.and_then(|()| carrier.cx().keys.reserve()));
        Ok(result?)
    }

    fn mirror(&self, control: &Control, stag: Stag) -> Stag {
        self.each_carrier(|carrier| carrier.cx().keys.mirror(&control.keys, stag));
        stag
    }
}
