//! Adopted memory at an address that no pool gives, which the conformance suite cannot make.

mod support;

use std::ptr::NonNull;

use support::plain_devices;
use tensorferry_backend_cpu::Source;
use tensorferry_core::backend::Region;
use tensorferry_core::{DType, Kernel, Options, Variable};

#[test]
fn an_update_through_a_misaligned_view_is_not_lost() {
    let double = Kernel::new("double").with(Source::new(|call| {
        call.output::<u64>(0)?.iter_mut().for_each(|value| *value *= 2);
        Ok(())
    }));
    for device in plain_devices(&Options::new()) {
        let mut memory = vec![0x0101_0101_0101_0101u64; 5];
        // SAFETY: the region owns the vector, and lies within it.
        let tensor = unsafe {
            let start = NonNull::new(memory.as_mut_ptr()).unwrap().cast::<u8>().add(4);
            device.adopt(Region::on_host(start, 32, memory), DType::U32, [8]).unwrap()
        };
        let wide = tensor.reinterpret(DType::U64).unwrap();
        drop(tensor);
        // A kernel gets a hidden copy of it, so a write in place would go astray.
        let variable = Variable::new(wide.try_into_mut().unwrap_err());
        let [] = device.launch(&double).update(&variable).wait().unwrap();
        let doubled = variable.read().unwrap().to_vec::<u64>().wait().unwrap();
        assert_eq!(doubled, [0x0202_0202_0202_0202; 4]);
    }
}
