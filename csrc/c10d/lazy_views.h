// Lets negated and conjugated views reach our backend.
#pragma once

namespace ucc_safe {

// torch's dispatcher resolves such a view into a copy before it calls a backend, and never copies
// back, so the result is lost. This skips that step for our groups alone. Call it once.
void pass_lazy_views_through();

}  // namespace ucc_safe
