#pragma once

namespace reflexd {

// The t that Student's distribution exceeds, in either direction, with
// probability `level`. `degrees` of freedom is at least 1, and may be a
// fraction.
double CriticalT(double level, double degrees);

}  // namespace reflexd
